"""The state that a user's step has besides its model and optimizers, found by a search.

`Program` is the entry point, and program.py defines the terms. search.py and walk.py find the
state, heap.py keeps the Python objects, and tensor_watch.py keeps the large tensors and those that
follow the weights.
"""
