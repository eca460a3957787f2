"""`harness run`: find the step in a script that nobody has changed, and put it under `protect`.

A script may set variables of the environment before it imports torch. So only the modules that
say so import torch, and they are loaded after the script has.
"""
