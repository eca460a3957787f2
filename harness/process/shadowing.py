"""Temporarily replace methods of a single object."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shadowed(owner: object, **replacements: Any) -> Iterator[None]:
    """Set the replacements on the instance, where they also take precedence over a subclass."""
    own = vars(owner)
    before = {name: own[name] for name in replacements if name in own}
    for name in replacements:
        getattr(owner, name)  # If a new version has dropped the name, fail now and not in silence.
    own.update(replacements)
    try:
        yield
    finally:
        for name in replacements.keys() - before.keys():
            own.pop(name, None)
        own.update(before)
