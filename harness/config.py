"""Every setting of the trainer, with its default and its limits.

This module does not import torch, so a mistyped command is refused at once. A recipe's own
settings stand beside the recipe.
"""

import codecs
import math
import re
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from os import PathLike
from typing import Any

from harness.errors import require, require_choice

# What `heal.skip_checks` can name. docs/mistakes.md says what each looks for.
CHECKS = (
    *("not_optimized", "cut_graph", "zero_grad", "stalled_weights", "loss_input", "broadcast"),
    *("eval_mode", "validation_mode", "batch_mixing", "input_scale", "constant_labels"),
    *("inputs", "targets", "target_shift", "answer_in_input", "data_order", "no_signal"),
    *("validation_inputs", "validation_overlap", "validation_course", "not_loaded", "schedule"),
    *("same_samples", "data_wait", "memory_growth", "slowdown", "overfit"),
)


def _at_least(section: str, config: object, **lowest: float) -> None:
    for key, low in lowest.items():
        value = getattr(config, key)
        valid = value is None or (math.isfinite(value) and value >= low)
        require(valid, f"{section}.{key}", value, f"{low} or more")


def _share(section: str, config: object, *keys: str) -> None:
    for key in keys:
        value = getattr(config, key)
        require(value is None or 0 < value < 1, f"{section}.{key}", value, "between 0 and 1")


def _paths(key: str, value: Any) -> str | list[str] | None:
    """A list of one is that path itself."""
    names = as_list(value)
    plain = all(name != "" and isinstance(name, str | int | PathLike) for name in names)
    require(plain and len(set(names)) == len(names), f"data.{key}", value, "different paths")
    return [str(name) for name in names] if len(names) > 1 else next(map(str, names), None)


def as_list(paths: Any) -> list[Any]:
    return list(paths) if isinstance(paths, list | tuple) else [paths] if paths else []


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclass
class ColumnConfig:
    """The names of a table's columns, where they are not among the usual ones."""

    path: str | None = None
    text: str | None = None
    label: str | None = None
    labels: list[str] = field(default_factory=list)  # Columns of 0 and 1, one for each label.
    group: str | None = None  # Such as a speaker or a patient. A split keeps each on one side.


@dataclass
class DataConfig:
    # Each of these two is a manifest, a folder or a pattern for shards, or a list of such.
    train: Any = None  # None: the built-in synthetic sample.
    valid: Any = None  # None: the corpus's own split, else part of `train`.
    valid_share: float = 0.1  # How much of `train` to hold out in that last case.
    weights: list[float] | None = None  # The shares of the corpora in `train`. None: by size.
    batch_size: int = 32  # For each process.
    batch_seconds: float = 320.0  # Speech: a batch's length with its padding, at most.
    workers: int | None = None  # Loader processes. None: by the device and the cores.
    worker_timeout_s: float = 120.0  # A worker that keeps the run waiting this long is replaced.
    exclude: str | None = None  # A quarantine.jsonl whose samples this run leaves out.
    columns: ColumnConfig = field(default_factory=ColumnConfig)
    group_pattern: str | None = None  # A regular expression that finds the group in a path.
    label_separator: str | None = None  # In a cell with several labels. None: any of ; , |
    # In a column of 0 and 1: `positive`, `negative`, or `leave_out` for the whole row.
    unsure: str | None = None  # What -1 means. None: such a row cannot be used.
    blank: str | None = None  # What an empty cell means. None: `negative`.
    decimal: str | None = None  # `point` or `comma`. None: as the table's own numbers show.
    root: str | None = None  # Where a table's relative paths start.
    label_files: str | None = None  # A pattern for those that a corpus's folder is labelled by.
    whole: bool = False  # Take class folders or a table as they are, whatever splits they name.
    encoding: str | None = None  # Of tables without a byte-order mark. None: UTF-8.
    allow_commands: bool = False  # Run those that a wav.scp or Lhotse's cuts give for audio.
    cache_dir: str | None = None  # None: healing-harness in the user's cache folder.
    cache_gb: float = 10.0  # 0 turns the disk cache off.

    def __post_init__(self) -> None:
        _at_least("data", self, batch_size=1, batch_seconds=0.01, cache_gb=0)
        _at_least("data", self, workers=0, worker_timeout_s=0.1)
        _share("data", self, "valid_share")
        self.train, self.valid = _paths("train", self.train), _paths("valid", self.valid)
        if self.weights is not None:
            count = len(as_list(self.train))
            fits = len(self.weights) == count and all(0 < w < math.inf for w in self.weights)
            expected = f"a positive number for each of the {count} corpora in data.train"
            require(fits, "data.weights", self.weights, expected)
        for key in "unsure", "blank":
            meaning = getattr(self, key) or "negative"
            require_choice(f"data.{key}", meaning, ("positive", "negative", "leave_out"))
        require_choice("data.decimal", self.decimal or "point", DECIMAL_MARKS)
        try:
            codecs.lookup(self.encoding or "utf-8")
            re.compile(self.group_pattern or "")
        except LookupError:
            require(False, "data.encoding", self.encoding, "a name such as cp1251 or shift_jis")
        except re.error:
            require(False, "data.group_pattern", self.group_pattern, "a regular expression")


@dataclass
class OptimConfig:
    name: str = "adamw"
    lr: float = 1e-3  # The schedule's peak.
    weight_decay: float = 0.01  # On matrices and kernels; never on biases and norms.
    betas: tuple[float, float] = (0.9, 0.98)  # AdamW
    momentum: float = 0.9  # SGD and Muon, with Nesterov's look-ahead
    # The LR of all layers but the last, as a share of `lr`. None: what suits the kind of model.
    backbone_lr_factor: float | None = 1.0
    layer_decay: float = 1.0  # Each block's LR, as a share of that of the block after it.
    freeze: list[str] = field(default_factory=list)  # Layers' names or patterns, or `backbone`.

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, ("adamw", "muon", "sgd"))
        require(0 < self.lr < math.inf, "optim.lr", self.lr, "a positive number")
        require(all(0 <= b < 1 for b in self.betas), "optim.betas", self.betas, "in [0, 1)")
        _at_least("optim", self, weight_decay=0, momentum=0, backbone_lr_factor=0)
        require(0 < self.layer_decay <= 1, "optim.layer_decay", self.layer_decay, "in (0, 1]")


@dataclass
class ScheduleConfig:
    name: str = "constant"  # What follows the warm-up.
    warmup_share: float = 0.0  # Of the run's steps.
    warmup_steps: int | None = None  # Wins over `warmup_share` when set.
    final_factor: float = 0.0  # Where cosine and linear end, as a share of the peak.

    def __post_init__(self) -> None:
        require_choice("schedule.name", self.name, ("cosine", "linear", "constant"))
        require(0 <= self.warmup_share <= 1, "schedule.warmup_share", self.warmup_share, "0 to 1")
        _at_least("schedule", self, warmup_steps=0, final_factor=0)


@dataclass
class ClipConfig:
    mode: str = "norm"
    limit: float = 1.0  # `norm`: the largest total norm. `value`: the largest element.
    quantile: float = 0.9  # `adaptive`: clip to this quantile of the recent norms.

    def __post_init__(self) -> None:
        require_choice("clip.mode", self.mode, ("norm", "value", "adaptive", "none"))
        require(0 < self.limit < math.inf, "clip.limit", self.limit, "a positive number")
        _share("clip", self, "quantile")


@dataclass
class TrainerConfig:
    max_epochs: int = 10
    max_steps: int | None = None  # Wins over `max_epochs` when set.
    max_time: str | None = None  # Such as 90m or 03:30:00. Then it stops, ready to be resumed.
    stop_signals: list[str] = field(default_factory=lambda: ["SIGUSR1"])  # Besides the usual.
    rank_timeout_s: float = 600.0  # How long a process waits for the others.
    step_timeout_s: float | None = None  # Exit if a step takes longer. None: only report a hang.
    compile: bool = False  # Train through torch.compile.
    deterministic: bool = False  # Exact replay on a GPU too, at some cost in speed.
    shard: bool = False  # Split the weights and the optimizer's state among the processes (FSDP2).
    sync_batchnorm: bool = False  # BatchNorm sees the samples of all processes.
    accumulate: int = 1  # Batches in one optimizer step.
    device: str = "auto"
    precision: str = "auto"  # bf16 on a GPU that has it, fp16 on other GPUs, else fp32.
    min_loss_scale: float = 1.0  # fp16 only. Overflow at this floor is a fault.
    average_decay: float | None = None  # Score and return a moving average of the weights.
    validate_every_epochs: int = 1
    validate_every_steps: int | None = None  # Wins over `validate_every_epochs` when set.
    validate_first: bool | None = None  # Before the first step too. None: with `init_from`.
    # Chooses checkpoints/best.pt, and drives early stopping. `auto`: the recipe does, by its data.
    best_metric: str = "loss"
    best_mode: str = "auto"  # `min` or `max`. `auto` knows the usual names, and refuses others.
    patience: int | None = None  # Stop after this many validations without a new best.
    checkpoint_every_steps: int | None = None
    checkpoint_every_minutes: float = 10.0
    keep_checkpoints: int = 3  # Besides step 0 and the best.
    log_every_steps: int = 10

    def __post_init__(self) -> None:
        require_choice("trainer.precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        require_choice("trainer.best_mode", self.best_mode, ("auto", "min", "max"))
        _share("trainer", self, "average_decay")
        _at_least(
            "trainer",
            self,
            max_epochs=1,
            max_steps=1,
            accumulate=1,
            min_loss_scale=2**-24,
            validate_every_epochs=1,
            validate_every_steps=1,
            patience=1,
            checkpoint_every_steps=1,
            checkpoint_every_minutes=0,
            keep_checkpoints=2,
            log_every_steps=1,
            rank_timeout_s=1,
            step_timeout_s=1,
        )
        require(self.max_seconds > 0, "trainer.max_time", self.max_time, "like 90m, 4h or 03:30:00")
        for name in self.stop_signals:
            known = name in signal.Signals.__members__ and name not in ("SIGKILL", "SIGSTOP")
            require(known or name == "SIGUSR1", "trainer.stop_signals", name, "a name like SIGUSR1")

    @property
    def max_seconds(self) -> float:
        """`max_time` as a number, or 0 if it cannot be read."""
        if self.max_time is None:
            return math.inf
        text = str(self.max_time).strip().lower()
        if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # As Slurm writes it.
            text = "{}d{}h{}m{}s".format(*clock.groups("0"))
        part = r"(\d+(?:\.\d+)?) *([dhms]|$) *"
        parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
        return sum(float(n) * {"d": 86400, "h": 3600, "m": 60}.get(unit, 1) for n, unit in parts)


@dataclass
class HealConfig:
    enabled: bool = True
    # `diagnose` finds the cause. `keep_lr` does too, but never changes the LR.
    # `classic` answers every NaN with a rollback and an LR cut.
    policy: str = "diagnose"
    snapshot_every_steps: int = 50
    keep_snapshots: int = 3  # Each is one copy of the training state in host memory.
    lr_factor: float = 1 / 3  # Each lower LR that a trial tries is this share of the last.
    # Budgets. Past one of these the run stops with a post-mortem.
    min_lr_scale: float = 1e-5
    max_lr_cuts: int = 8
    max_rollbacks: int = 10  # Within 1,000 steps.
    # These two remedies are cheap. With None, they go on until they cost too much data or time.
    max_redos: int | None = None  # Transient faults within 100 steps.
    max_fragile_steps: int | None = None  # Fragile operations, or bad batches, within 100 steps.
    max_storage_wait_s: float = 60.0  # For one outage.
    max_bad_share: float = 0.1  # Of the training samples.
    max_crashes: int = 3  # Attempts in a row that die at the same step.
    max_bundle_mb: int = 2048  # The tensors of a post-mortem.
    max_recorded_mb: int = 2048  # Batches kept for replay: of your loop or trainer, or a stream.
    skip_checks: list[str] = field(default_factory=list)  # Names from CHECKS, or `all`.
    report_samples: bool = True  # False keeps the samples out of report.html and the trackers.

    def __post_init__(self) -> None:
        require(isinstance(self.skip_checks, list), "heal.skip_checks", self.skip_checks, "a list")
        for name in self.skip_checks:
            require_choice("heal.skip_checks", name, (*CHECKS, "all"))
        require_choice("heal.policy", self.policy, ("diagnose", "keep_lr", "classic"))
        _share("heal", self, "lr_factor", "min_lr_scale", "max_bad_share")
        _at_least(
            "heal",
            self,
            snapshot_every_steps=1,
            keep_snapshots=1,
            max_lr_cuts=0,
            max_rollbacks=0,
            max_redos=0,
            max_fragile_steps=0,
            max_storage_wait_s=0,
            max_crashes=1,
            max_bundle_mb=0,
            max_recorded_mb=1,
        )

    @property
    def diagnoses(self) -> bool:
        return self.enabled and self.policy != "classic"


@dataclass
class DrillConfig:
    faults: list[str] = field(default_factory=list)  # The names in harness/doctor/drills.py.
    at: float = 0.5  # When a fault strikes, as a share of the run.
    share: float = 0.01  # How many of the samples a fault of the data hits.
    rank: int | None = None  # The one process that it strikes. None: all.

    def __post_init__(self) -> None:
        _share("drill", self, "at", "share")


@dataclass
class Settings:
    """What the trainer needs besides a model, an optimizer and data."""

    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    clip: ClipConfig = field(default_factory=ClipConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    heal: HealConfig = field(default_factory=HealConfig)
    # The processes that a step's batch is made for. A run notes them when it starts, so that a
    # resume on more or fewer takes the same batches.
    processes: int | None = None
    trackers: list[str] = field(default_factory=list)  # `wandb` and `mlflow`.

    def __post_init__(self) -> None:
        require(isinstance(self.trackers, list), "trackers", self.trackers, "a list")
        for name in self.trackers:
            require_choice("trackers", name, ("wandb", "mlflow"))
        require(self.seed >= 0, "seed", self.seed, "0 or more")
        require(
            self.processes is None or self.processes > 0, "processes", self.processes, "1 or more"
        )

    def only(self, *keys: str) -> dict[str, Any]:
        """These sections and settings, such as `heal` or `trainer.device`, as plain data.

        A run stores only those that it uses. The defaults of the others would not be true of it.
        """
        values, chosen = asdict(self), dict[str, Any]()
        for section, _, name in (key.partition(".") for key in keys):
            if name:
                chosen.setdefault(section, {})[name] = values[section][name]
            else:
                chosen[section] = values[section]
        return chosen


@dataclass
class RunConfig(Settings):
    """What the command line adds: things to build, named by `_target_`."""

    recipe: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    optim: OptimConfig = field(default_factory=OptimConfig)
    drill: DrillConfig = field(default_factory=DrillConfig)
    resume: str | None = None  # A run folder, or `auto` to start or continue in hydra.run.dir.
    readmit: bool = False  # With `resume`: quarantined samples that have been repaired come back.
    init_from: str | None = None  # A run folder or checkpoint whose weights this run starts with.
    callback: str | None = None  # A function to import, which is told all that is logged.
