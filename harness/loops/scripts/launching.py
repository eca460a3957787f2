"""Run a script as `python` would, with its own files rewritten as they are imported."""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from harness.errors import InputError
from harness.loops.scripts.rewriting import Site, compile_with_sites
from harness.process.code_owners import owner_of

MAY_MATTER = b"backward", b"train", b"step", b"epoch"  # Other files are not even parsed.


class Importer:
    """A finder for `sys.meta_path`. It leaves the finding to the others."""

    def __init__(self, sites: dict[str, Site], after: dict[str, Callable[[Any], None]]) -> None:
        """It fills `sites`. Each function in `after` gets the module of that name, once loaded."""
        self.sites = sites
        self.after = after

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self.after.keys() & sys.modules.keys():
            self.after[name](sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return spec
        if name in self.after or owner_of(spec.origin) == "user":
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def compile(self, file: str) -> CodeType | None:
        """None if the file needs no change."""
        source = Path(file).read_bytes()
        if not any(word in source for word in MAY_MATTER):
            return None
        code, sites = compile_with_sites(source, file) or (None, [])
        self.sites |= {site.key: site for site in sites}
        return code


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Importer) -> None:
        super().__init__(name, path)
        self.importer = importer

    def get_code(self, name: str) -> CodeType | None:
        """Rewritten code never goes into `__pycache__`, where `python` would find it."""
        is_users = owner_of(self.path) == "user"
        return (self.importer.compile(self.path) if is_users else None) or super().get_code(name)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if after := self.importer.after.get(self.name):
            after(module)


def run_as_main(importer: Importer, target: str, is_a_module: bool, arguments: list[str]) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_a_module else Path(target).resolve().parent)
    spec = _main_of(target) if is_a_module else None
    file = str(spec.origin if spec else Path(target).absolute())
    if not Path(file).is_file():
        raise InputError(f"{target} is not a Python file. For a module, put -m before its name.")
    main = ModuleType("__main__")
    vars(main).update(__file__=file, __spec__=spec, __builtins__=builtins, __cached__=None)
    main.__loader__ = spec.loader if spec else SourceFileLoader("__main__", file)
    main.__package__ = spec.parent if spec else None
    sys.modules["__main__"] = main
    sys.argv[:] = [file if spec else target, *arguments]
    code = importer.compile(file)
    exec(code or compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def hide_our_frames() -> None:
    """From the traceback of an exception that is about to end the process."""
    own_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        kept = None
        for each in reversed(_scripts_part(trace)):
            kept = TracebackType(kept, each.tb_frame, each.tb_lasti, each.tb_lineno)
        own_hook(kind, error.with_traceback(kept), kept)

    sys.excepthook = hook


def _scripts_part(trace: TracebackType | None) -> list[TracebackType]:
    """If the exception arose in our own code, that stays to be seen."""
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    first = files.index(__file__) if __file__ in files else 0
    is_ours = owner_of(files[-1]) == "harness" and files[-1] != __file__ if files else False
    pairs = list(zip(entries, files, strict=True))[first:]
    return [entry for entry, file in pairs if is_ours or owner_of(file) != "harness"]


def _main_of(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # A package has failed to import another.
            raise
        spec = None
    if spec is None:
        raise InputError(f"There is no module named {name}. Check the name and the folder.")
    return spec if spec.submodule_search_locations is None else _main_of(f"{name}.__main__")
