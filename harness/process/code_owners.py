"""Whose code a file is. This module does not import torch, so that the watchdog can use it."""

import sys
import sysconfig
from functools import cache
from pathlib import Path

_HARNESS = Path(__file__).parent.parent
_STDLIB = Path(sysconfig.get_path("stdlib"))


@cache
def owner_of(file: str) -> str:
    """One of "harness", "library", "python" and "user". Recipes and drills count as the user's."""
    path = Path(file)
    if path.is_relative_to(_HARNESS):
        is_users = path.is_relative_to(_HARNESS / "recipes") or path.name == "drills.py"
        return "user" if is_users else "harness"
    if {"site-packages", "dist-packages"} & set(path.parts) or _is_installed(path):
        return "library"
    return "python" if path.is_relative_to(_STDLIB) or file.startswith("<frozen") else "user"


def _is_installed(path: Path) -> bool:
    """Whether it is in a package that `pip install --target` has put on the path."""
    folders = (folder for folder in path.parents[1:] if str(folder) in sys.path)
    return any(any(folder.glob("*.dist-info")) for folder in folders)
