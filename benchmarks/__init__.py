"""Long measurements. Each runs as `python -m benchmarks.NAME` and writes under benchmarks/out."""
