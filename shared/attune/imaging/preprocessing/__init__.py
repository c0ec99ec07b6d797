"""Brain extraction, bias correction and registration of one scan."""
