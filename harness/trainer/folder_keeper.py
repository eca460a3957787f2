"""Keep a run in a folder of its own, whatever happens to the one that it began in."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from harness.distributed import DistContext
from harness.errors import InputError
from harness.state.crashes import CrashLog
from harness.state.run_folder import RunFolder
from harness.state.sizes import write_sizes
from harness.trainer.checkpointer import Checkpointer

LOOK_EVERY_S = 1.0


@dataclass
class FolderKeeper:
    """Rank 0 alone looks at the folder and fills it. The others follow it to a new path."""

    folder: RunFolder
    checkpointer: Checkpointer
    crashes: CrashLog
    dist: DistContext

    def __post_init__(self) -> None:
        self.store, self.reporter = self.checkpointer.store, self.checkpointer.reporter
        self._lock: filelock.BaseFileLock | None = None
        self._locked: os.stat_result | None = None  # The lock's file.
        self._looked_at, self._was_lost = time.monotonic(), False

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        check = self.folder.require_a_run if resume else self.folder.require_unused
        check()
        self._claim()
        try:
            check()  # Another run may have come and gone meanwhile.
            yield
        finally:
            self._release()

    def fill(self) -> None:
        """Write what describes the run. Raises OSError."""
        folder = self.folder
        if (sizes := self.checkpointer.source.sizes) is not None:
            write_sizes(folder.sizes, sizes)
        folder.write_config(self.checkpointer.info.config)
        folder.summary.unlink(missing_ok=True)  # It describes an earlier attempt.
        self.crashes.open(folder.crashes)

    def seems_lost(self) -> bool:
        """Cheap enough for every step."""
        if time.monotonic() - self._looked_at >= LOOK_EVERY_S:
            self._looked_at, self._was_lost = time.monotonic(), self._is_lost()
        return self._was_lost

    def mend(self) -> bool:
        """All ranks call this. Returns whether the run has a new folder, without a checkpoint."""
        if path := self.dist.from_main(self._replace_if_lost):
            self._follow(path)
            self.checkpointer.validator.best = None  # best.pt went with the folder.
        return bool(path)

    def places_for_a_last_save(self) -> Iterator[None]:
        """All ranks call this. Each item is a new folder, for as long as the last save fails."""
        self.store.wait()
        if not (failure := self.dist.from_main(lambda: self.store.unsaved)):
            return
        home = self.folder.path
        for parent in self.dist.from_main(self._other_parents):
            if not (path := self.dist.from_main(lambda: self._move_into(parent, home))):  # noqa: B023
                continue
            self._follow(path)
            yield
            self.store.wait()
            if not self.dist.from_main(lambda: self.store.unsaved):
                self.reporter.warn("last save", f"{failure} The run was saved in {path} instead.")
                self.dist.from_main(lambda: self._bring_along(RunFolder(home)))
                return
            self.dist.from_main(lambda: shutil.rmtree(self.folder.path, ignore_errors=True))
        self._follow(home)
        self.store.unsaved = self.store.problems["write"] = failure
        self.dist.from_main(self._reopen_logs)

    def _claim(self) -> None:
        lock = self.folder.claim()
        self._release()
        self._lock, self._locked = lock, self.folder.lock.stat()

    def _release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = self._locked = None

    def _is_lost(self) -> bool:
        """An open file keeps its inode, so a lock with another one is another run's."""
        try:
            is_ours = not self._locked or os.path.samestat(self.folder.lock.stat(), self._locked)
            return not (is_ours and (not self._locked or self.folder.config.stat()))
        except OSError as error:  # Any other is an outage, which a new folder would not cure.
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def _replace_if_lost(self) -> Path | None:
        self._was_lost = False
        if not self._is_lost():
            return None
        self.store.wait()
        home, step = self.folder.path, self.checkpointer.module.state.step
        self._release()
        is_free = not os.path.exists(self.folder.config)  # Or a new run has begun there.
        if not (is_free and self._settle()):
            moves = (self._move_into(parent, home) for parent in self._other_parents())
            if not any(moves):
                self._follow(home)
                return None
        where = (
            "It was made anew"
            if self.folder.path == home
            else f"The run goes on in {self.folder.path}"
        )
        self.reporter.warn(
            f"folder {step}",
            f"step {step}: {home} was deleted, emptied or renamed. {where}, without the earlier "
            "checkpoints and curves.",
        )
        return self.folder.path

    def _other_parents(self) -> list[Path]:
        places = [self.folder.path.parent, Path(tempfile.gettempdir())]
        with suppress(OSError):
            places.insert(1, Path.cwd())
        return list(dict.fromkeys(places))

    def _move_into(self, parent: Path, home: Path) -> Path | None:
        with suppress(OSError):
            self._follow(Path(tempfile.mkdtemp(prefix=f"{home.name}-continued-", dir=parent)))
            if self._settle():
                return self.folder.path
            shutil.rmtree(self.folder.path, ignore_errors=True)
        return None

    def _settle(self) -> bool:
        try:
            self._claim()
            self.crashes.close(forget=False)
            self.fill()
        except (OSError, InputError):
            return False
        self._reopen_logs()
        return True

    def _reopen_logs(self) -> None:
        self.reporter.open_logs(self.checkpointer.healer.history())

    def _follow(self, path: Path) -> None:
        self.store.wait()
        self.folder.path = path
        self.store.folder = self.folder.checkpoints

    def _bring_along(self, old: RunFolder) -> None:
        with suppress(OSError):
            old.crashes.unlink()
        for source in old.metrics, old.checkpoints / self.store.best_path.name:
            with suppress(OSError):
                shutil.copyfile(source, self.folder.path / source.relative_to(old.path))
