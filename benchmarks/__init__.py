"""Every figure in the docs comes from here. Run a benchmark as `python -m benchmarks.NAME`."""
