"""The folder of one run: who may write to it, and what is where."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import yaml

from harness.errors import InputError
from harness.state import files
from harness.state.migrations import upgrade
from harness.state.schemas import FORMATS

FORMAT = FORMATS["run folder"]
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.incidents = self.path / "incidents.jsonl"
        self.quarantine = self.path / "quarantine.jsonl"
        self.suspects = self.path / "suspects.csv"
        self.sizes = self.path / "sizes.npy"
        self.job = self.path / "job.json"
        self.crashes = self.path / ".running"
        self.clock = self.path / ".launched"
        self.hangs = self.path / "hangs"
        self.departures = self.path / "departures"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.postmortem = self.path / "postmortem"

    def is_used(self) -> bool:
        ours = self.config, self.summary, self.metrics, self.incidents, self.quarantine
        return any(path.exists() for path in (*ours, self.checkpoints))

    def require_unused(self) -> None:
        if self.is_used():
            raise InputError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, "
                "or choose another folder."
            )

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except OSError:
            raise InputError(f"There is no run in {self.path}. Check the path.") from None
        except yaml.YAMLError:
            config = None
        if not isinstance(config, dict):
            raise files.Damaged(f"{self.config} is damaged: it is not a YAML mapping.")
        config = upgrade("run folder", self.config, config)
        del config["format"]
        return config

    def config_to_resume(self, resume: object) -> dict[str, Any] | None:
        """The config of the run to continue here. None if a new one is to start."""
        if resume and (resume != "auto" or self.config.exists()):
            return self.read_config()
        self.require_unused()
        return None

    def read_summary(self) -> dict[str, Any] | None:
        return self.read_json(self.summary)

    def read_json(self, path: Path) -> dict[str, Any] | None:
        """The content of `self.summary` or `self.job`, if that file exists."""
        return upgrade("run folder", path, files.read_json(path)) if path.exists() else None

    def write_config(self, config: dict[str, Any]) -> None:
        text = yaml.safe_dump({"format": FORMAT} | config, sort_keys=False, allow_unicode=True)
        files.write_text(self.config, text)

    def time_used(self, continues: bool) -> float:
        """The seconds since the launch that this attempt `continues`. Otherwise one begins now."""
        with suppress(OSError, ValueError):
            if continues:
                return time.time() - float(self.clock.read_text())
            files.write_text(self.clock, str(time.time()))
        return 0.0

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock however the process ends."""
        check = self.read_config if resume else self.require_unused
        check()
        lock = filelock.FileLock(self.path / ".lock")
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
        try:
            check()  # Another run may have come and gone meanwhile.
            yield
        finally:
            lock.release()
