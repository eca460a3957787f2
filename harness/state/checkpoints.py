"""Disk checkpoints: written in the background, atomic, verified on load, versioned and rotated."""

import logging
import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from harness.devices.limits import in_words
from harness.distributed import DistContext
from harness.errors import InputError, describe
from harness.state import frozen
from harness.state.files import Damaged
from harness.state.migrations import upgrade
from harness.state.registry import Snapshot
from harness.state.schemas import FORMATS
from harness.state.tensor_files import load_tensors, peek, save_tensors
from harness.tensors import nest

log = logging.getLogger(__name__)

MAX_PENDING_WRITES = 2  # A best and a step checkpoint often come together.

Find = Callable[[Any], dict[str, Any] | None]  # The latest state or checkpoint up to a step.


def load_checkpoint(
    path: Path,
    mesh: Any = None,
    wanted: Callable[[str], bool] = lambda name: True,
    at_hand: Callable[[], Mapping[str, Any]] = dict,
) -> dict[str, Any]:
    """Read a checkpoint, with its shards and its frozen weights.

    Only the `wanted` sharded tensors are loaded: whole, or with a `mesh` only this rank's rows.
    `at_hand` gives the live model's weights, which may spare reading the file of frozen weights.
    """
    content = upgrade("checkpoint", path, load_tensors(path))
    if shards := content.pop("shards", None):
        from harness.state.shards import load_shards  # DCP is slow to import.

        folder = path.with_name(Path(shards["folder"]).name)
        content = load_shards(folder, shards["checksums"], content, mesh, wanted)
    if "frozen" in content:
        frozen.put_back(content, path, at_hand())
    return content


def find_trained(path: Path, best: bool = False) -> Path:
    """A checkpoint, or a run folder's last or best one."""
    path = path.expanduser()
    if path.is_dir():
        checkpoints = CheckpointStore(path / "checkpoints", writable=False)
        steps = checkpoints.steps()
        path = checkpoints.best_path if best or not steps else checkpoints.path(steps[-1])
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}. Give a run folder, or a file in one.")
    return path


def load_trained(path: Path, best: bool = False) -> dict[str, Any]:
    """What `find_trained` finds, with its scored `weights` and `step`."""
    path = find_trained(path, best)
    content = load_checkpoint(path, wanted=lambda name: not name.startswith("state.optimizer"))
    if state := content.pop("state", None):
        content |= {"weights": state["model"]["weights"] | state["average"], "step": state["step"]}
    return content


class CheckpointStore:
    """The checkpoints of a run whose ranks all hold the same state. Rank 0 alone writes."""

    def __init__(
        self, folder: Path, keep: int = 2, writable: bool = True, dist: DistContext | None = None
    ) -> None:
        self.dist = dist or DistContext()
        self.folder = folder
        self.keep = keep
        self.writable = writable
        self.problems: dict[str, str] = {}  # Files that were damaged, or could not be written.
        self.unsaved: str | None = None  # Why the latest step checkpoint is missing, if it is.
        self.model: nn.Module | None = None  # The live one, whose frozen weights are shared.
        self._frozen_files: set[str] = set()  # Those that this attempt has written.
        self._abandoned: set[int] = set()
        self._writer = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []

    @property
    def best_path(self) -> Path:
        return self.folder / "best.pt"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.pt"

    def steps(self) -> list[int]:
        self.wait()
        return self._steps()

    def save(self, step: int, content: Mapping[str, Any], untrained: Collection[str] = ()) -> None:
        """`content` must not change afterwards. The `untrained` weights are written only once."""
        self._submit(self._save_and_prune, step, dict(content), untrained)

    def save_best(self, content: Mapping[str, Any]) -> None:
        self._submit(self._write, self.best_path, content)

    def on_all_ranks(self, find: Find, up_to: float) -> Any:
        """Every process calls this, and all get the state of the same step."""
        return self.dist.from_main(lambda: find(up_to))

    def to_save(self, find: Callable[[], Snapshot | None]) -> Snapshot | None:
        """For a run that is ending: the state that `find` gives, on the ranks that save it."""
        return find() if self.writable else None

    def abandon_after(self, step: int) -> None:
        """Ignore the checkpoints that a rollback has undone. The next save deletes them."""
        self._abandoned |= {s for s in self.steps() if s > step}

    def tidy(self, kept: Collection[int]) -> None:
        """Finish a rotation that a kill cut short. `kept` is the newest checkpoint's list."""
        self._abandoned |= set(self.steps()) - set(kept)
        for partial in self.folder.glob(".*.partial") if self.writable else ():
            partial.unlink()
        for shards in self.folder.glob("step-*.shards") if self.writable else ():
            if not (self.folder / f"{shards.name.partition('.')[0]}.pt").exists():
                shutil.rmtree(shards, ignore_errors=True)

    def wait(self, for_all_but: int = 0) -> None:
        while len(self._pending) > for_all_but:
            self._pending.pop(0).result()

    def best(self) -> dict[str, Any] | None:
        """The step and metrics of best.pt, which may be newer than any other checkpoint."""
        self.wait()
        content = self._load(self.best_path) if self.best_path.exists() else None
        return content and {key: content[key] for key in ("step", "metrics")}

    def newest(self, after: int = -1, up_to: float = float("inf")) -> dict[str, Any] | None:
        """The latest intact checkpoint in a range of steps."""
        if after >= up_to:
            return None
        steps = [step for step in reversed(self.steps()) if after < step <= up_to]
        return next(filter(None, (self._load(self.path(step)) for step in steps)), None)

    def _load(self, path: Path) -> dict[str, Any] | None:
        try:
            return self._read(path)
        except Damaged as error:
            self._report(path.name, f"{error} It was passed over.")
            return None

    def _read(self, path: Path) -> dict[str, Any]:
        return load_checkpoint(path, at_hand=self._weights_at_hand)

    def _weights_at_hand(self) -> Mapping[str, Any]:
        return self.model.state_dict() if self.model else {}

    def _steps(self) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.pt"))
        return sorted({int(number) for number in numbers if number.isdecimal()} - self._abandoned)

    def _submit(self, *call: Any) -> None:
        if self.writable:
            self.wait(for_all_but=MAX_PENDING_WRITES - 1)
            self._pending.append(self._writer.submit(*call))

    def _save_and_prune(
        self, step: int, content: dict[str, Any], untrained: Collection[str]
    ) -> None:
        intact = [s for s in self._steps() if s < step and self.path(s).name not in self.problems]
        if untrained and self.dist.is_main:
            content = self._without_frozen_weights(content, untrained)
        size = nest.bytes_in(content)
        # There is to be room for this checkpoint, and then still for the program's own files.
        while len(intact) > 2 and self._lacks_room(2 * size):
            self._remove(self.path(intact.pop(1)))
        # Step 0 stays: a rate that was wrong from the start rolls back to it.
        kept = sorted({0, *[*intact, step][-self.keep :]})
        self.unsaved = self._write(self.path(step), {**content, "kept": kept})
        if not self.unsaved:
            for other in {*self._steps(), *self._abandoned} - set(kept):
                self._remove(self.path(other))
            self._abandoned = set()
            if len(kept) > 2 and self._lacks_room(size):
                self._remove(self.path(kept[1]))
            self._remove_unused_frozen_weights()

    def _without_frozen_weights(
        self, whole: dict[str, Any], untrained: Collection[str]
    ) -> dict[str, Any]:
        """Move the frozen weights to their own file, or leave them in if that write fails."""
        content = dict(whole)
        with suppress(OSError, RuntimeError):
            if weights := frozen.set_apart(content, untrained):
                file = self.folder / content["frozen"]["file"]
                if not (file.name in self._frozen_files and file.exists()):
                    frozen.write(file, weights)
                    self._frozen_files.add(file.name)
            return content
        return whole

    def _remove_unused_frozen_weights(self) -> None:
        files = list(self.folder.glob(frozen.PATTERN)) if self.dist.is_main else []
        with suppress(InputError, OSError):
            # If a checkpoint cannot be read now, it may need any of the files, so none is removed.
            steps = self._steps() if files[1:] else []
            used = {peek(self.path(step)).get("frozen", {}).get("file") for step in steps}
            for file in files if steps else ():
                if file.name not in used:
                    file.unlink()

    def _lacks_room(self, size: int) -> bool:
        with suppress(OSError):
            usage = shutil.disk_usage(self.folder)
            # Some network file systems give no size.
            if self.dist.is_main and usage.total and usage.free < size:
                text = f"The disk has {in_words(usage.free)} left, so fewer checkpoints are kept."
                self._report("room", self.problems.get("room", text))
                return True
        return False

    def _write(self, path: Path, content: Mapping[str, Any]) -> str | None:
        """What went wrong, if anything. A disk that is full now may not be so next time."""
        try:
            self.folder.mkdir(exist_ok=True)
            self._store(path, {"format": FORMATS["checkpoint"], **content})
        except (OSError, RuntimeError) as error:  # torch wraps the OSError of a write.
            why = describe(error.__context__ or error)
            return self._report("write", f"{path} could not be written ({why}).")
        return None

    def _store(self, path: Path, content: Mapping[str, Any]) -> None:
        save_tensors(path, dict(content))
        self._remove_shards(path, but=content.get("shards", {}).get("folder"))

    def _remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._remove_shards(path)

    def _remove_shards(self, path: Path, but: str | None = None) -> None:
        for shards in self.folder.glob(f"{path.stem}.*.shards"):
            if shards.name != but:
                shutil.rmtree(shards, ignore_errors=True)

    def _report(self, key: str, text: str) -> str:
        if self.problems.get(key) != text:
            log.warning(text)
        self.problems[key] = text
        return text
