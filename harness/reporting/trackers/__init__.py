"""Weights & Biases and MLflow. Each is fed by a process of its own.

Their libraries draw from the global generators, start threads, and may wait for minutes for a
server. In another process, none of that can touch the run, or a tracker of the user's own.
"""
