"""The errors that the harness raises on purpose."""

import importlib
import re
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the run is saved, and can be resumed.

RAISED = "Your program raised"  # How a run that a user's own error has ended says so.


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


class CannotRejoin(ProcessLost):
    """This process failed while the others waited in a collective. Only its exit tells them."""


class NeedsNewProcess(BaseException):
    """This process cannot go on. The run is saved in `folder`, and a new process can."""

    folder: Path


class DeviceLost(TrainingFailed, NeedsNewProcess):
    """The device is lost to this process."""


class Outgrown(NeedsNewProcess):
    """A leak is about to end the process. No Exception, so that `except Exception` passes it on."""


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
        raise missing_extra(module, extra) from None


def missing_extra(module: str, extra: str) -> InputError:
    return InputError(f"This needs {module}: pip install 'healing-harness[{extra}]'")


def describe(error: BaseException) -> str:
    """An exception in one line."""
    text = str(error).strip().partition("\n")[0][:300]
    return text if isinstance(error, BadSample | InputError) else f"{type(error).__name__}: {text}"


def pattern_of(message: str) -> str:
    """What messages of one kind share: each word with a number or a path in it becomes #."""
    return " ".join("#" if re.search(r"[\d/\\]", word) else word for word in message.split())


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


def is_a_signal(error: BaseException | None) -> bool:
    """Whether a program raises this to steer itself, as `StopIteration` or its own `Done`."""
    kind = type(error)
    if not isinstance(error, Exception) or kind.__module__.startswith(("harness.", "torch.")):
        return False
    built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    return built_in is StopIteration or (built_in is Exception and kind is not Exception)


def is_likely_bug(error: BaseException | None) -> bool:
    """Whether this is a programming error, unless single samples turn out to cause it."""
    if isinstance(error, TypeError | AttributeError | KeyError | NotImplementedError):
        return True
    if _REFUSED_VALUES.search(str(error)):
        return False
    if isinstance(error, RuntimeError | ValueError | IndexError):
        return is_certain_bug(error) or bool(_SHAPE_MISMATCH.search(str(error)))
    return is_certain_bug(error)


# CUDA's own words for the errors after which every call fails.
_LOST_CONTEXT = re.compile(
    "device-side assert|illegal memory access|illegal instruction|misaligned address"
    "|unspecified launch failure|launch timed out|hardware stack error|invalid program counter"
    "|global/shared address space|uncorrectable (ECC|NVLink) error|tensor memory not completely"
    "|Invalid access of peer GPU memory"
)


_NO_SHARED_MEMORY = re.compile(r"shared memory|</torch_\w+>")
MORE_SHARED_MEMORY = (
    "/dev/shm is too small for their batches. Make it larger, in Docker with --shm-size=8g"
)


def is_dead_device(error: BaseException | None) -> bool:
    """Whether the CUDA context is lost, so that nothing more can run in this process."""
    return isinstance(error, RuntimeError) and bool(_LOST_CONTEXT.search(str(error)))


def is_out_of_shared_memory(error: BaseException | None) -> bool:
    """Loader workers hand their batches over through /dev/shm. These are torch's own words."""
    return bool(_NO_SHARED_MEMORY.search(str(error)))


def release_frames(error: BaseException | None) -> None:
    """For an exception that is kept, since its frames hold the failed step's whole graph.

    `traceback.clear_frames` would leave their closures, which hold each hooked layer's input. So
    the traceback is rebuilt from empty frames, with the same files, functions and lines.
    """
    seen, chain = set(), [error]
    while chain:
        if (each := chain.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            rebuilt = None
            for frame, line in reversed(list(traceback.walk_tb(each.__traceback__))):
                rebuilt = TracebackType(rebuilt, _empty_frame(frame.f_code), -1, line or 0)
            each.__traceback__ = rebuilt
            chain += [each.__cause__, each.__context__]


def _empty_frame(like: CodeType) -> FrameType:
    def never_started() -> Iterator[None]:
        yield

    code = never_started.__code__.replace(
        co_filename=like.co_filename, co_name=like.co_name, co_firstlineno=like.co_firstlineno
    )
    return FunctionType(code, {})().gi_frame
