"""Notice a run that has stopped making steps, and say where it is stuck.

The watching is done by another process, because a stuck call may hold the GIL. That process has to
start in milliseconds, and sees no installed package. So all files here but watchdog.py, and what
they import of the harness, may use the standard library alone.
"""
