"""The site daemon's control RPC."""
