"""Generated training programs, which test that a run under the harness never ends worse."""
