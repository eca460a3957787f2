"""The errors that the harness raises on purpose."""

import importlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the run is saved, and can be resumed.


class InputError(ValueError):
    """A setting, path or file cannot be used. The message says what, where and what to do."""


class BadSample(ValueError):
    """One sample cannot be used. A dataset raises this to give the reason in its own words."""


class Infeasible(BadSample):
    """The model cannot produce this sample's target. It is left out even with healing off."""

    PREFIX = "infeasible"  # How its message begins.


class TrainingFailed(RuntimeError):
    """The run stopped because it could not be healed. `postmortem` is the report's folder."""

    postmortem: Path | None = None


class ProcessLost(TrainingFailed):
    """Another process of the run has died or hangs. The run can be resumed."""


class Interrupted(BaseException):
    """The run was asked to stop. Not an Exception, so that no diagnosis takes it for a fault."""


def require(condition: bool, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key` unless `condition` holds."""
    if not condition:
        raise InputError(f"{key}={value} is not valid: it must be {expected}.")


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise InputError(f"This needs {module}: pip install 'healing-harness[{extra}]'") from None


def describe(error: BaseException) -> str:
    """An exception in one line."""
    text = str(error).strip().partition("\n")[0][:300]
    return text if isinstance(error, BadSample | InputError) else f"{type(error).__name__}: {text}"


_SHAPE_MISMATCH = re.compile(
    r"shape|size mismatch|must match the size|sizes of tensors|to match target|same dtype"
    r"|dimension out of range|channels, but got|expected scalar type|does not require grad"
    r"|equal size|same device|values to unpack|inplace operation",
    re.IGNORECASE,
)
# torch.distributions mentions a shape when it refuses a value, such as a NaN logit.
_REFUSED_VALUES = re.compile("to satisfy the constraint|to be within the support")


def is_certain_bug(error: BaseException | None) -> bool:
    """Whether only a change to the program can cure this, whatever the data."""
    return isinstance(error, NameError | ImportError | SyntaxError | InputError)


def is_likely_bug(error: BaseException | None) -> bool:
    """Whether this is a programming error, unless single samples turn out to cause it."""
    if isinstance(error, TypeError | AttributeError | KeyError | NotImplementedError):
        return True
    if _REFUSED_VALUES.search(str(error)):
        return False
    if isinstance(error, RuntimeError | ValueError | IndexError):
        return is_certain_bug(error) or bool(_SHAPE_MISMATCH.search(str(error)))
    return is_certain_bug(error)


def is_dead_device(error: BaseException | None) -> bool:
    """Whether the CUDA context is lost, so that nothing more can run in this process."""
    pattern = "device-side assert|illegal memory access|unspecified launch failure"
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))
