"""Keep a run in a folder of its own, whatever happens to the one that it began in."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import filelock

from harness.data.set_aside import read_notes
from harness.distributed import DistContext
from harness.errors import InputError
from harness.healing.events import Event, Quarantined
from harness.state import files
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
        self.store = self.checkpointer.store
        self.reporter = self.checkpointer.reporter
        self._lock: filelock.BaseFileLock | None = None
        self._locked: os.stat_result | None = None  # The lock's file.
        self._looked_at = time.monotonic()
        self._was_lost = False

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
        for path in folder.summary, folder.previews, folder.report:  # Of an earlier attempt.
            path.unlink(missing_ok=True)
        with suppress(FileExistsError):  # If it is a file, the save will say so.
            folder.checkpoints.mkdir()
        if notes := read_notes(folder.set_aside):
            overrides = self.checkpointer.healer.runner.overrides
            later = (line for index, line in notes.items() if index not in overrides.absences)
            files.write_text(folder.set_aside, "".join(f"{line}\n" for line in later))
        self.crashes.open(folder.crashes)

    def observe(self, event: Event) -> None:
        """Note a quarantined sample at once: a user may delete it before the next checkpoint."""
        if not (isinstance(event, Quarantined) and self._lock):
            return
        if lines := self.checkpointer.describe(event.samples):
            with suppress(OSError), self.folder.set_aside.open("a") as file:
                file.writelines(f"{line}\n" for line in lines)

    def seems_lost(self) -> bool:
        """Cheap enough for every step."""
        if time.monotonic() - self._looked_at >= LOOK_EVERY_S:
            self._looked_at, self._was_lost = time.monotonic(), self._is_lost()
        return self._was_lost

    def mend(self) -> bool:
        """All ranks call this. Returns whether the folder was replaced, which needs a save."""
        if path := self.dist.from_main(self._replace_if_lost):
            self._follow(path)
            self.checkpointer.validator.best = self.dist.from_main(self.store.best)
        return bool(path)

    def save_at_last(self, save: Callable[[], None]) -> None:
        """All ranks call this. If the save fails, the run moves to a place where it does not."""

        def attempt() -> str | None:
            save()
            self.store.wait()
            return self.dist.from_main(lambda: self.store.unsaved)

        if not (failure := attempt()):
            return
        home, claim = RunFolder(self.folder.path), (self._lock, self._locked)
        # Keep the original folder's lock in `claim`, in case no other place works.
        self._lock = None
        for parent in self.dist.from_main(self._other_parents):
            if path := self.dist.from_main(partial(self._move_into, parent, home.path)):
                self._follow(path)
                if not attempt():
                    self.reporter.warn(
                        "last save", f"{failure} The run was saved in {path} instead."
                    )
                    self.dist.from_main(lambda: self._bring_along(home))
                    if claim[0]:
                        claim[0].release()
                    return
                self.dist.from_main(partial(shutil.rmtree, path, ignore_errors=True))
        self._release()
        self._lock, self._locked = claim
        self._follow(home.path)
        self.store.unsaved = self.store.problems["write"] = failure
        self.dist.from_main(self._reopen_logs)
        self.crashes.path = home.crashes

    def _claim(self) -> None:
        lock = self.folder.claim()
        self._release()
        self._lock, self._locked = lock, self.folder.lock.stat()

    def _release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = self._locked = None

    def _has_our_lock(self) -> bool:
        """Whether the folder's lock file is still the one that this run has locked.

        We hold ours open, so its inode cannot be reused. A file with another inode is not ours.
        """
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(self._locked and os.path.samestat(self.folder.lock.stat(), self._locked))
        return False

    def _is_lost(self) -> bool:
        if not self._lock:
            return False
        # Any other OSError is a storage outage, which a new folder would not cure.
        with suppress(OSError):
            parts = self.folder.config, self.folder.checkpoints
            return not (self._has_our_lock() and all(part.exists() for part in parts))
        return False

    def _replace_if_lost(self) -> Path | None:
        self._was_lost = False
        if not self._is_lost():
            return None
        self.store.wait()
        folder, home, step = self.folder, self.folder.path, self.checkpointer.module.state.step
        is_taken = not self._has_our_lock() and all(
            map(os.path.exists, (folder.lock, folder.config))
        )
        if not is_taken and self._settle():
            what = "was deleted, emptied or renamed. It was made anew"
            if self.store.steps():
                what = "lost some files. They were written anew"
        elif any(self._move_into(parent, home) for parent in self._other_parents()):
            what = f"was deleted or renamed, and cannot be used. The run goes on in {folder.path}"
        else:
            self._follow(home)
            return None
        lacking = "" if self.store.steps() else ", without the earlier checkpoints"
        self.reporter.warn(f"folder {step}", f"step {step}: {home} {what}{lacking}.")
        return folder.path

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
            if not self._has_our_lock():
                self._claim()
            self.crashes.close(forget=False)
            self.folder.crashes.unlink(missing_ok=True)  # Or this attempt would count as a crash.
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
        for source in old.metrics, *old.checkpoints.glob("best.*"):
            with suppress(OSError):
                copy = shutil.copytree if source.is_dir() else shutil.copyfile
                copy(source, self.folder.path / source.relative_to(old.path))
