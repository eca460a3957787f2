"""What goes into a checkpoint, and taking a run up again from one."""

import hashlib
import logging
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from harness.engine.plan import Plan
from harness.engine.state import Snapshot
from harness.engine.step import Engine
from harness.errors import InputError
from harness.healing.ledger import Ledger
from harness.recipe import Labels
from harness.storage.checkpoints import Checkpoints
from harness.trainer.validation import Validator

log = logging.getLogger(__name__)


@dataclass
class Archive:
    checkpoints: Checkpoints
    engine: Engine
    ledger: Ledger
    validator: Validator
    config: dict[str, Any]
    labels: Labels
    best: dict[str, Any] | None = None

    def save(self, state: Snapshot) -> None:
        """`state` has been examined: an unchecked one could rotate the good ones away."""
        self.checkpoints.save(
            state["step"],
            {
                "state": state,
                "plan": asdict(self.engine.plan),
                "ledger": asdict(self.ledger),
                "extra_steps": self.engine.extra_steps,
                "base_lrs": self.engine.base_lrs,
                "validations": self.validator.results,
                "identity": self._identity,
                "config": self.config,
                "labels": self.labels,
            },
        )

    def save_best(self, metrics: dict[str, float]) -> None:
        """The weights that were scored, which are the averaged ones if there is an average."""
        self.best = {"step": self.engine.state.step, "metrics": metrics}
        with self.engine.state.average.applied():
            weights = self.engine.state.parts["model"].state_dict()["weights"]
            content = {"weights": weights, "config": self.config, "labels": self.labels}
            self.checkpoints.save_best(content | self.best)

    def resume(self) -> None:
        engine, saved = self.engine, self.checkpoints.newest()
        if saved is None:
            if self.checkpoints.steps():
                raise InputError(f"No checkpoint in {self.checkpoints.folder} is intact.")
            return  # It was killed before its first one.
        for name, value in self._identity.items():
            if saved["identity"][name] != value:
                raise InputError(
                    f"Cannot resume {self.checkpoints.folder.parent}: {name} changed since it was "
                    "saved. Put that back as it was, or start a new run."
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
        self.best = self.checkpoints.best()
        log.info("Resuming from step %d.", step)
        if step == engine.total_steps:
            log.info("That is the run's whole length. Raise max_steps to train on.")
        if saved["base_lrs"] != engine.base_lrs:
            engine.plan = engine.plan.with_lr_scale(step, 1.0)
            self.ledger.failed_lr_scales.clear()
            log.info("The LR is now %g, without any earlier backoff.", engine.base_lrs[0])

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it continues."""
        engine, samples = self.engine, self.engine.samples
        ids = "\n".join(str(samples.id(index)) for index in range(len(samples)))
        groups = [len(group["params"]) for group in engine.optimizer.param_groups]
        return {
            "the model": {name: list(p.shape) for name, p in engine.model.named_parameters()},
            "the optimizer": [type(engine.optimizer).__name__, groups],
            "weight averaging": engine.state.average.decay is not None,
            "the vocabulary or class list": self.labels,
            "the training data": hashlib.sha256(ids.encode(errors="replace")).hexdigest(),
            "the batch size": [engine.order.batch_size, engine.order.accumulate],
            "the seed": engine.seed,
        }
