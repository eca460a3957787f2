"""The lowest rung: watch the updates that no run protects. This module imports torch."""

import functools
import math
import sys
import traceback
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.loops.scripts.session import is_under_the_harness, tell
from harness.loops.stored_step import StoredStep
from harness.process.code_owners import owner_of
from harness.state.parts import optimized_parameters

if TYPE_CHECKING:
    from harness.loops.scripts.session import Session

NOT_FOUND = "no loop or function of your files has both its backward pass and its update"
HISTORY_STEPS = 20


class Watch:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self.updates = 0  # That no run has protected, or that another part of the harness made.
        self.made = 0  # The optimizers that the script has made outside its steps.
        self.is_patient = False  # The next update may yet be protected, so say nothing of this one.
        self.trainer_obstacle = ""  # Why the running trainer is not healed.
        self._births: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._is_watched: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()
        self._announced: set[str] = set()
        self._norms: deque[float] = deque(maxlen=HISTORY_STEPS)
        self._has_reported = self._has_a_hook = False
        own_init = Optimizer.__init__

        @functools.wraps(own_init)
        def init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            own_init(optimizer, *args, **kwargs)
            self._births[optimizer] = next(session.clock)
            self.made += session.is_in_charge
            if not self._has_a_hook:
                self._has_a_hook = True
                register_optimizer_step_pre_hook(torch.compiler.disable(self._before_an_update))

        Optimizer.__init__ = init  # type: ignore[method-assign,assignment]

    def birth_of(self, owners: Iterable[Any]) -> int:
        """When the script made the last of these optimizers."""
        return max((self._births.get(each, 0) for each in owners), default=0)

    def leave_alone(self, optimizers: Iterable[Optimizer]) -> None:
        """Their run has stopped, and has said why."""
        self._is_watched.update(dict.fromkeys(optimizers, False))

    def _before_an_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if StoredStep.requested or not self.session.is_in_charge:
            return
        self.updates += 1
        if self.is_patient:
            self.is_patient = False
            return
        if optimizer not in self._is_watched:
            self._is_watched[optimizer] = not is_under_the_harness()
            if self._is_watched[optimizer]:
                self._announce()
        # A GradScaler hands a fused optimizer its overflow flag, and an overflow is routine.
        is_skipped = getattr(optimizer, "found_inf", False)
        if self._is_watched[optimizer] and not (self._has_reported or is_skipped):
            self._check(optimizer)

    def _announce(self) -> None:
        frames, session = _users_frames(), self.session
        reasons = (
            site.obstacle or session.refusals.get(site.key, "another step or optimizer has the run")
            for frame in frames
            for site in session.sites.values()
            if site.file == frame.filename and site.first_line <= frame.lineno <= site.last_line
        )
        reason = self.trainer_obstacle or next(reasons, NOT_FOUND)
        text = f"watching the update at {_place(frames)}, on the Watch rung"
        text += "." if session.only_watches else f": {reason}."
        if text not in self._announced:
            self._announced.add(text)
            tell(text)

    def _check(self, optimizer: Optimizer) -> None:
        weights: list[Any] = optimized_parameters(optimizer)
        # The norm of a shard would take a collective.
        plain = (each for each in weights if type(each.grad) is torch.Tensor)
        grads = [each.grad for each in plain if not each.grad.is_sparse]
        self._norms.append(norm := float(torch.nn.utils.get_total_norm(grads)))
        if math.isfinite(norm) or all(grad.isfinite().all() for grad in grads):
            return
        self._has_reported = True
        broken = sum(type(w.grad) is torch.Tensor and not w.isfinite().all() for w in weights)
        self._report(
            f"Update {self.updates - 1} has a gradient that is not finite",
            f"Where: {_place(_users_frames())}",
            f"Weights that were not finite before it: {broken} of {len(weights)} tensors",
            f"The last gradient norms: {', '.join(f'{each:.3g}' for each in self._norms)}",
            "Cause: not looked into, since the step is only watched. To name the operation, put "
            "`with harness.explain(model):` around it.",
        )

    def _report(self, title: str, *facts: str) -> None:
        from harness.postmortem.report import plain
        from harness.state import files

        file = self.session.begin_record() / "postmortem" / "report.md"
        lines = [f"# {title}", *(f"- {plain(fact)}" for fact in facts), ""]
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(file, "\n".join(lines))
        except OSError as error:
            tell(f"{title}. {file} could not be written: {error.strerror}.")
        else:
            tell(f"{title}, and the script goes on with it. See {file}.")


def _users_frames() -> list[Any]:
    """The innermost first, and none from outside the script."""
    frames = reversed(traceback.extract_stack(sys._getframe()))
    return [frame for frame in frames if owner_of(frame.filename) == "user"]


def _place(frames: list[Any]) -> str:
    return f"{frames[0].filename}:{frames[0].lineno}" if frames else "a line of a library"
