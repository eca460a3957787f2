"""Detect, diagnose, decide, act. `Healer` is the way in, and it answers with events.

           within one step      across steps
detect     step/module.py       detectors.py, monitor.py
diagnose   diagnosis/           trials/run.py, mechanisms.py
decide     policy.py            trials/decision.py, curves.py
act        remedies.py          rollbacks.py, failures.py
"""
