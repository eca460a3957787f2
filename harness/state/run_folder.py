"""The folder of one run: who may write to it, and what is where."""

import functools
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from harness.errors import InputError
from harness.state import files, schemas, stored_config
from harness.state.migrations import upgrade
from harness.state.schemas import FORMATS

log = logging.getLogger(__name__)

FORMAT = FORMATS["run folder"]
SUMMARY_KEYS = (
    *("status", "steps", "extra_steps", "metrics", "best", "lr_scale", "lr", "incidents"),
    *("quarantined", "weights_sha256"),
)
LOCK_WAIT_S = 1.0  # The loader workers of a killed run hold its lock a moment longer.


@dataclass
class RunInfo:
    """What is stored about a run, without anything looking inside."""

    entry: str  # The way in: "train", "fit", "Guard", "protect", or a trainer's path.
    config: dict[str, Any]
    labels: dict[str, Any] = field(default_factory=dict)
    code: dict[str, Any] | None = None  # How to rebuild the task. Only "train" knows that.
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # For TensorBoard's HParams.
    place: schemas.Place | None = None  # Of a user's loop, among those of its program.
    command: list[str] | None = None  # None: that of this process.
    arguments: Callable[[], dict[str, Any]] = dict  # Those that `config` does not hold.


class _Entry:
    """A path in a run folder. It is computed at each access, since a run may move."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "RunFolder", kind: type) -> Path:
        return folder.path / self.name


class RunFolder:
    """Only the checkpoints are precious. A run resumes whatever has happened to the rest."""

    config = _Entry("config.yaml")
    summary = _Entry("summary.json")
    spreads = _Entry("spreads.json")
    metrics = _Entry("metrics.jsonl")
    incidents = _Entry("incidents.jsonl")
    quarantine = _Entry("quarantine.jsonl")
    suspects = _Entry("suspects.csv")
    record = _Entry("record.json")
    previews = _Entry("previews.json")
    report = _Entry("report.html")
    trackers = _Entry("trackers")
    sizes = _Entry("sizes.npy")
    job = _Entry("job.json")
    set_aside = _Entry(".set-aside")
    lock = _Entry(".lock")
    crashes = _Entry(".running")
    clock = _Entry(".launched")
    hangs = _Entry("hangs")
    memory = _Entry("memory")
    departures = _Entry("departures")
    checkpoints = _Entry("checkpoints")
    tensorboard = _Entry("tensorboard")
    postmortem = _Entry("postmortem")

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()

    def is_used(self) -> bool:
        logs = self.summary, self.metrics, self.incidents, self.quarantine
        return self.can_be_resumed() or any(path.exists() for path in logs)

    def can_be_resumed(self) -> bool:
        return self.config.exists() or any(self.checkpoints.glob("*.pt"))

    def require_unused(self) -> None:
        if self.can_be_resumed():
            raise InputError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, "
                "or choose another folder."
            )
        if self.is_used():
            self.require_a_run()

    def require_a_run(self) -> None:
        if not self.is_used():
            raise InputError(f"There is no run in {self.path}. Check the path.")
        if not self.can_be_resumed():
            raise self._nothing_left()

    def read_config(self) -> dict[str, Any]:
        """That of config.yaml if the file is whole, and otherwise the newest checkpoint's."""
        self.require_a_run()
        config, is_sealed = stored_config.read(self.config)
        if config:
            config = upgrade("config", self.config, config)
        saved = None if is_sealed else self.newest_description()
        # Without a checksum, someone has removed it to edit the file, or release 1 wrote that.
        if saved and not stored_config.has_the_keys(config, saved["config"]):
            _warn_once(
                f"{self.config} is missing, damaged or edited, so the checkpoint's settings "
                "apply. Give any changes as overrides."
            )
            return saved["config"]
        if not config:
            raise self._nothing_left()
        del config["format"]
        return config

    def newest_description(self) -> dict[str, Any] | None:
        """The newest checkpoint that says what run it is of. Its tensors are not read."""
        from harness.state.tensor_files import peek  # This module must not import torch.

        for path in sorted(self.checkpoints.glob("*.pt"), reverse=True):
            with suppress(files.Damaged):
                return peek(path)
        return None

    def config_to_resume(self, resume: object) -> dict[str, Any] | None:
        """The config of the run to continue here. None if a new one is to start."""
        if resume and (resume != "auto" or self.is_used()):
            return self.read_config()
        self.require_unused()
        return None

    def read_summary(self) -> dict[str, Any] | None:
        return self.read_json(self.summary, SUMMARY_KEYS)

    def read_json(self, path: Path, keys: Collection[str]) -> dict[str, Any] | None:
        """The content of one of the folder's JSON files, if it exists. Raises Damaged."""
        if not path.exists():
            return None
        content = files.read_json(path, keys)
        try:
            return upgrade("run folder", path, content)
        except InputError as error:  # For a release that is really newer, the config says so.
            raise files.Damaged(str(error)) from None

    def write_config(self, config: dict[str, Any]) -> None:
        stored_config.write(self.config, {"format": FORMATS["config"]} | config)

    def _nothing_left(self) -> InputError:
        return InputError(
            f"{self.path} holds the remains of a run, with no intact config or checkpoint to "
            "continue from. Remove it, or choose another folder."
        )

    def time_used(self, continues: bool) -> float:
        """The seconds since the launch that this attempt `continues`. Otherwise one begins now."""
        with suppress(OSError, ValueError):
            if continues:
                return time.time() - float(self.clock.read_text())
            files.write_text(self.clock, str(time.time()))
        return 0.0

    def claim(self) -> filelock.BaseFileLock:
        """Become the folder's only writer. The system drops the lock however the process ends."""
        lock = filelock.FileLock(self.lock, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(LOCK_WAIT_S)
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another folder."
            ) from None
        return lock


@functools.cache
def _warn_once(text: str) -> None:
    log.warning(text)
