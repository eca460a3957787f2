"""Give a script's Lightning or Transformers trainer our subclass, for as long as it trains."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from harness.errors import InputError
from harness.loops.scripts.session import Session
from harness.loops.trainers import lightning

Patches = dict[str, Callable[[Any], None]]  # By the name of the module that defines a `Trainer`.


def patches_for(session: Session) -> Patches:
    patches: Patches = {
        f"{package}.trainer.trainer": functools.partial(_patch, session, "fit", package)
        for package in ("lightning.pytorch", "pytorch_lightning")
    }
    patches["transformers.trainer"] = functools.partial(_patch, session, "train", "transformers")
    return patches


def _patch(session: Session, method: str, package: str, module: Any) -> None:
    own = getattr(module.Trainer, method)

    @functools.wraps(own)
    def healed(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if session.only_watches or not session.is_in_charge or hasattr(trainer, "start_healing"):
            return own(trainer, *args, **kwargs)
        assert session.watch is not None
        kind = type(trainer)
        try:
            trainer.__class__ = _healing(kind, package, trainer)
            trainer.start_healing(True, session.begin_record())
            return own(trainer, *args, **kwargs)
        except InputError as refusal:
            if getattr(trainer, "summary", None):  # Its run had begun.
                raise
            session.watch.trainer_obstacle = str(refusal).partition(". ")[0]
        finally:
            trainer.__class__ = kind
        try:
            return own(trainer, *args, **kwargs)
        finally:
            session.watch.trainer_obstacle = ""

    setattr(module.Trainer, method, healed)


def _healing(kind: type, package: str, trainer: Any) -> type:
    if package != "transformers":
        environment = getattr(trainer.strategy, "cluster_environment", None)
        if trainer.strategy.launcher and not getattr(
            environment, "creates_processes_externally", 0
        ):
            raise InputError("Lightning starts the other processes without us, so use torchrun")
        lightning.choose(package)
    folder = "transformers" if package == "transformers" else "lightning"
    ours = import_module(f"harness.loops.trainers.{folder}.trainer").Trainer
    bases = (ours,) if issubclass(ours, kind) else (ours, kind)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
