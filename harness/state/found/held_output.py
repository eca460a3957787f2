"""Hold back what a step prints, logs and writes while it is run again.

Output cannot be put back as state can. So a repeated step's calls are only written down, and they
are made afterwards if that attempt turns out to be the one that counts.
"""

import builtins
import inspect
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from harness.process.code_owners import owner_of
from harness.process.shadowing import shadowed
from harness.state.found.places import Entries
from harness.state.found.walk import Found

Calls = list[Callable[[], Any]]


class Addition(partial[Any]):
    """A call that adds to some output. Unlike one that replaces a file, it must not come twice."""


OF_A_PATH = "write_text", "write_bytes", "rename", "replace", "unlink", "mkdir"
# By module, the functions whose only effect is output. A method's name begins with its class.
FILE_WRITERS: dict[str, tuple[str, ...]] = {
    "torch": ("save",),
    "numpy": ("save", "savez", "savez_compressed", "savetxt"),
    "os": ("replace", "rename", "remove", "unlink", "mkdir", "makedirs"),
    "shutil": ("copy", "copyfile", "move", "rmtree"),
    "pathlib": tuple(f"Path.{name}" for name in OF_A_PATH),
    "safetensors.torch": ("save_file", "save_model"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "diffusers.models.modeling_utils": ("ModelMixin.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save", "Accelerator.save_state"),
    "lightning.fabric.fabric": ("Fabric.save",),
    "PIL.Image": ("Image.save",),
    "matplotlib.pyplot": ("savefig", "imsave"),
    "torchvision.utils": ("save_image",),
}
LOGGERS: dict[str, tuple[str, ...]] = {
    "tqdm.std": tuple(f"tqdm.{name}" for name in ("update", "set_postfix", "set_description")),
    "torch.utils.tensorboard.writer": ("FileWriter.add_event",),
    "tensorboardX.writer": ("FileWriter.add_event",),
    "wandb": ("log", "Run.log"),
    "accelerate.accelerator": ("Accelerator.log",),
    "lightning.fabric.fabric": ("Fabric.log", "Fabric.log_dict"),
    "mlflow": ("log_metric", "log_metrics"),
}
OPENING_FOR_OTHERS = "pathlib", "pathlib._local", "gzip", "bz2", "lzma", "codecs"
WRITERS_NAMES = {
    name for each in (FILE_WRITERS, LOGGERS) for names in each.values() for name in names
}
FOR_ANY_CALLER = ("add_event",)  # The library's own methods call these for the user.


@contextmanager
def holding_output(outputs: list[Found]) -> Iterator[Calls]:
    """`outputs` are those that the step can reach. Other threads' output passes as ever."""
    holder = _Holder()
    with ExitStack() as stack:
        files = (sys.stdout, sys.stderr, *(found.value for found in outputs))
        for file in {id(each): each for each in files}.values():
            if hasattr(file, "__dict__") and hasattr(file, "write"):
                stack.enter_context(shadowed(file, write=partial(holder.write, file, file.write)))
        stack.enter_context(_replaced(builtins, "open", holder.opener(builtins.open)))
        stack.enter_context(_replaced(io, "open", holder.opener(io.open)))
        stack.enter_context(_replaced(logging.Logger, "callHandlers", holder.log_handler()))
        stand_ins: dict[int, Any] = {}  # By the id of each function.
        for owner, name, adds in _writers():
            function = getattr(owner, name)
            stand_ins[id(function)] = holder.writer(function, adds)
            stack.enter_context(_replaced(owner, name, stand_ins[id(function)]))
        # The program may have imported such a function, and a CSV writer has bound its `write`.
        for found in outputs:
            writer, variables = found.value, found.holder
            held = _HeldCalls(writer, holder.calls) if hasattr(writer, "writerow") else None
            held = held or stand_ins.get(id(writer))
            if held and isinstance(variables, Entries) and variables.get(found.key) is writer:
                variables.put(found.key, held)
                stack.callback(variables.put, found.key, writer)
        yield holder.calls


def is_a_writer(value: Any) -> bool:
    is_a_function = inspect.isfunction(value) or inspect.isbuiltin(value)
    return is_a_function and value.__name__ in WRITERS_NAMES


def _writers() -> Iterator[tuple[Any, str, bool]]:
    """For each writer that is imported: its owner, its name, and whether it adds to output."""
    for writers in FILE_WRITERS, LOGGERS:
        for module in writers.keys() & sys.modules.keys():
            for kind, _, name in (each.rpartition(".") for each in writers[module]):
                owner = getattr(sys.modules[module], kind, None) if kind else sys.modules[module]
                if hasattr(owner, name):
                    yield owner, name, writers is LOGGERS


class _Holder:
    def __init__(self) -> None:
        self.calls: Calls = []
        self._thread = threading.get_ident()

    def write(self, file: Any, own: Callable[[Any], Any], content: Any) -> Any:
        if threading.get_ident() != self._thread:
            return own(content)
        self.calls.append(Addition(lambda: file.closed or file.write(content)))
        return len(content)

    def writer(self, function: Callable[..., Any], adds: bool) -> Callable[..., Any]:
        def held(*args: Any, **kwargs: Any) -> Any:
            is_in_memory = any(isinstance(each, io.IOBase) for each in args)
            if is_in_memory or not self._holds(function.__name__ in FOR_ANY_CALLER):
                return function(*args, **kwargs)
            return self.calls.append((Addition if adds else partial)(function, *args, **kwargs))

        return held

    def opener(self, own: Callable[..., Any]) -> Callable[..., Any]:
        def held(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if not (set(mode) & set("wax") and self._holds(for_any_caller=False)):
                return own(file, mode, *args, **kwargs)
            stand_in = _BytesFile() if "b" in mode else _TextFile()

            def write() -> None:
                with own(file, mode, *args, **kwargs) as real:
                    real.write(stand_in.getvalue())

            self.calls.append(Addition(write) if "a" in mode else write)
            return stand_in

        return held

    def log_handler(self) -> Callable[..., None]:
        own = logging.Logger.callHandlers

        def held(logger: logging.Logger, record: logging.LogRecord) -> None:
            if threading.get_ident() != self._thread or record.name.startswith("harness"):
                own(logger, record)
            else:
                self.calls.append(Addition(own, logger, record))

        return held

    def _holds(self, for_any_caller: bool) -> bool:
        """A library's own files, such as a compiler's cache, have to be written."""
        caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        while caller and caller.f_globals.get("__name__") in OPENING_FOR_OTHERS:
            caller = caller.f_back
        is_users = caller is not None and owner_of(caller.f_code.co_filename) == "user"
        return threading.get_ident() == self._thread and (is_users or for_any_caller)


class _HeldCalls:
    def __init__(self, owner: Any, calls: Calls) -> None:
        self._owner = owner
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._owner, name)

        def hold(*args: Any, **kwargs: Any) -> None:
            self._calls.append(Addition(own, *args, **kwargs))

        return hold if callable(own) else own


class _TextFile(io.StringIO):
    def close(self) -> None:
        """Its content is still needed."""


class _BytesFile(io.BytesIO):
    def close(self) -> None:
        """Its content is still needed."""


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    own = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, own)
