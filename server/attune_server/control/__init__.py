"""The coordinator daemon's control RPC."""
