"""`harness doctor`: try this machine's devices with real faults. It needs no data."""
