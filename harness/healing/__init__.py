"""Detect, diagnose, decide, act.

           within one step      across steps
detect     engine.step          detectors
diagnose   diagnosis            trial, arms
decide     policy               verdict
act        step_healer          run_healer
"""
