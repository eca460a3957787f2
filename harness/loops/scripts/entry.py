"""What the rewritten files call. In any process but the script's own, all of it does nothing."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.loops.scripts.session import Session

# A step's variables by name. A key "break", "continue" or "return" says how the step was left.
Variables = dict[str, Any]

session: "Session | None" = None
is_compiling: Callable[[], bool] = bool  # torch's own, once the script has imported that.


def protects(key: str) -> bool:
    return not is_compiling() and session is not None and session.protects(key)


def take(key: str, step: Callable[..., Variables], inputs: Variables) -> Variables | None:
    """None if the script has to take the step itself."""
    assert session is not None
    return session.take(key, step, inputs)


def leave(keyword: str | None = None, value: Any = None) -> Variables:
    return dict(sys._getframe(1).f_locals) | ({keyword: value} if keyword else {})


def loop() -> AbstractContextManager[None]:
    return nullcontext() if is_compiling() or session is None else session.loop()
