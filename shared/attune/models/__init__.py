"""Network modules: encoders, heads and the scanner correction."""
