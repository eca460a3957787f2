"""Five real failures, rebuilt on synthetic data. Run one as `python -m examples.NAME`."""
