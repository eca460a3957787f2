"""What goes into a checkpoint, and taking a run up again from one."""

import hashlib
import itertools
import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from harness import nest
from harness.data.samples import Samples
from harness.engine.plan import Plan
from harness.engine.state import Snapshot
from harness.engine.step import Engine
from harness.errors import InputError
from harness.healing.ledger import Ledger
from harness.recipe import Labels
from harness.reporting.reporter import Reporter
from harness.storage.checkpoints import Checkpoints
from harness.trainer.validation import Validator

log = logging.getLogger(__name__)


@dataclass
class Provenance:
    """What the trainer stores about a run, without looking inside."""

    config: dict[str, Any]
    labels: Labels = field(default_factory=dict)
    code: dict[str, Any] | None = None  # How to rebuild the task. None for `harness.fit`.
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # For TensorBoard's HParams.


@dataclass
class Archive:
    checkpoints: Checkpoints
    engine: Engine
    ledger: Ledger
    validator: Validator
    reporter: Reporter
    provenance: Provenance
    best: dict[str, Any] | None = None

    def save(self, state: Snapshot) -> None:
        """`state` has been examined: an unchecked one could rotate the good ones away."""
        content = {
            "state": state,
            "plan": asdict(self.engine.plan),
            "ledger": asdict(self.ledger),
            "extra_steps": self.engine.extra_steps,
            "tick": self.reporter.tick - (self.engine.state.step - state["step"]),
            "base_lrs": self.engine.base_lrs,
            "validations": dict(self.validator.results),
            "identity": self._identity,
            "scoring": self._scoring,
        }
        self.checkpoints.save(state["step"], content | self._description())

    def save_best(self, metrics: dict[str, float]) -> None:
        """The weights that were scored, which are the averaged ones if there is an average."""
        self.best = {"step": self.engine.state.step, "metrics": metrics}
        with self.engine.state.average.applied():
            weights = nest.host_copy(self.engine.model.state_dict())
        self.checkpoints.save_best({"weights": weights} | self._description() | self.best)

    def require_saved(self) -> None:
        self.checkpoints.wait()
        if self.checkpoints.unsaved:
            raise InputError(f"{self.checkpoints.unsaved} Make room, and resume the run.")

    def _description(self) -> dict[str, Any]:
        about, outputs = self.provenance, list(self.engine.task.outputs())
        return {"config": about.config, "labels": about.labels, "outputs": outputs}

    def _newest(self) -> dict[str, Any] | None:
        saved = self.checkpoints.newest()
        if saved is None and self.checkpoints.steps():
            raise InputError(f"No checkpoint in {self.checkpoints.folder} is intact.")
        return saved and saved | {"best": self.checkpoints.best()}

    def resume(self) -> None:
        engine, saved = self.engine, self.engine.team.from_leader(self._newest)
        if saved is None:
            return  # It was killed before its first checkpoint.
        for name, value in self._identity.items():
            if saved["identity"][name] != value:
                raise InputError(
                    f"Cannot resume {self.checkpoints.folder.parent}: {name} changed since it was "
                    f"saved ({_difference(saved['identity'][name], value)}). "
                    "Put that back as it was, or start a new run from its weights with init_from."
                )
        if saved["state"]["step"] > engine.total_steps:
            raise InputError(
                f"The run is at step {saved['state']['step']}, beyond a length of "
                f"{engine.total_steps} steps. Raise max_steps, or start a new run."
            )
        engine.state.restore(saved["state"])
        step, screened = engine.state.step, engine.plan.quarantine
        engine.plan = Plan(**saved["plan"])
        for sample in screened.keys() - engine.plan.quarantine.keys():  # Newly excluded.
            start, reason = screened[sample]
            engine.plan.quarantine[sample] = max(start, step), reason
            engine.plan.screened.add(sample)
        engine.steps_computed = step + saved["extra_steps"]
        vars(self.ledger).update(vars(Ledger(**saved["ledger"])))
        self.validator.results = saved["validations"]
        self.validator.forget_after(step)
        self.best, self.reporter.tick = saved["best"], saved["tick"]
        if saved["scoring"] != self._scoring:
            self.best, self.validator.results = None, {}
            log.info("Validation has changed, so earlier scores and the best are forgotten.")
        if step == engine.total_steps:  # The summary's scores are always measured, not recalled.
            self.validator.forget_after(step - 1)
        self.checkpoints.tidy(saved["kept"])
        log.info("Resuming from step %d.", step)
        if step == engine.total_steps:
            log.info("That is the run's whole length. Raise max_steps to train on.")
        if saved["base_lrs"] != engine.base_lrs:
            engine.plan = engine.plan.with_lr_scale(step, 1.0)
            self.ledger.failed_lr_scales.clear()
            log.info("The LR is now %g, without any earlier backoff.", engine.base_lrs[0])

    @cached_property
    def _scoring(self) -> list[Any]:
        """What two validations must share to be compared."""
        samples = self.validator.samples
        return [samples and _checksums(samples), self.validator.config.best_metric]

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it continues."""
        engine = self.engine
        groups = [len(group["params"]) for group in engine.optimizer.param_groups]
        order = engine.order
        return {
            "the vocabulary or class list": self.provenance.labels,
            "the model": {name: str(list(p.shape)) for name, p in engine.model.named_parameters()},
            "the optimizer": {"type": type(engine.optimizer).__name__, "groups": str(groups)},
            "weight averaging": engine.state.average.decay is not None,
            "the training data": _checksums(engine.samples),
            "the batch size": f"{order.batch_size} x {order.accumulate} x {order.processes}",
            "the seed": engine.seed,
        }


def _checksums(samples: Samples) -> dict[str, Any]:
    ids, labels = hashlib.sha256(), hashlib.sha256()
    rows = samples.listing()
    while chunk := list(itertools.islice(rows, 1000)):
        for digest, column in zip((ids, labels), zip(*chunk, strict=True), strict=True):
            digest.update("\n".join(map(str, [*column, ""])).encode(errors="replace"))
    return {
        "the number of samples": len(samples),
        "the checksum of their names": ids.hexdigest()[:12],
        "the checksum of their labels": labels.hexdigest()[:12],
    }


def _difference(was: Any, now: Any) -> str:
    if isinstance(was, dict) and isinstance(now, dict):
        key = next(key for key in was | now if was.get(key) != now.get(key))
        return f"{key}: {_difference(was.get(key), now.get(key))}"
    if isinstance(was, list) and isinstance(now, list):
        gone, new = ([x for x in a if x not in b][:10] for a, b in ((was, now), (now, was)))
        return f"new {new}, gone {gone}" if gone or new else "another order"
    return f"was {was}, is {now}"
