"""Network presets and their registry."""
