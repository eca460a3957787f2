"""How the Transformers Trainer computes a batch and updates the weights."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness.checks.course import Course
from harness.loops.recorded_source import Window
from harness.loops.trainers.adapter import Adapter, Agree, Piece, overrides
from harness.loops.trainers.journal import Journal
from harness.process.shadowing import shadowed
from harness.state.found.places import Entries
from harness.state.found.search import unwrapped
from harness.state.found.walk import Found

STOCK_TRAINERS = "transformers.trainer", "harness."
HOOKS = "on_pre_optimizer_step", "on_optimizer_step"  # Those of callbacks, inside a step.


class Position(NamedTuple):
    global_step: int
    epoch: float | None
    num_items: Any  # What the step's loss is a mean over, if the model counts tokens.


class TransformersAdapter(Adapter):
    entry = "integrations.transformers.Trainer"

    def __init__(self, trainer: Any) -> None:
        """The methods that `taking_over` shadows are looked up here, a subclass's among them."""
        self.trainer = trainer
        self.model = trainer.model
        accelerator = trainer.accelerator
        self._step = trainer.optimizer.step
        self.optimizers = [unwrapped(trainer.optimizer)]
        self.scaler = accelerator.scaler
        self.precision = accelerator.mixed_precision if accelerator.native_amp else "fp32"
        wrapped = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)  # Compiled.
        self.ddp = wrapped if isinstance(wrapped, DistributedDataParallel) else None
        self.num_items: Any = None
        self._training_step = trainer.training_step
        self._clip = trainer._clip_grad_norm
        self._grad_norm = trainer._get_grad_norm
        self._events = {hook: getattr(trainer.callback_handler, hook) for hook in HOOKS}
        self._window = 1, None  # Its number of batches, and of items.
        self._losses: list[Tensor] = []  # What `training_step` has returned in this attempt.

    @property
    def weighs_tokens(self) -> bool:  # type: ignore[override]
        return self.num_items is not None

    @contextmanager
    def taking_over(self, grad_norm: Any) -> Iterator[None]:
        """The run clips and updates, so the trainer's own calls do nothing."""
        trainer = self.trainer
        unchanged = dict.fromkeys(HOOKS, lambda args, state, control: control)
        with (
            shadowed(trainer, _clip_grad_norm=lambda model: None, _get_grad_norm=grad_norm),
            shadowed(trainer.callback_handler, **unchanged),
            shadowed(trainer.optimizer, step=wraps(self._step)(lambda: None)),
        ):
            yield

    def arguments(self) -> dict[str, Any]:
        return {"trainer": self.trainer.args.to_dict()}

    def roots(self) -> list[Found]:
        """What a subclass adds to the trainer, such as running metrics, belongs to the step."""
        trainer = self.trainer
        stock = (c for c in type(trainer).__mro__ if c.__module__.startswith(STOCK_TRAINERS))
        members = {name: member for each in stock for name, member in vars(each).items()}
        codes = (inspect.unwrap(m).__code__ for m in members.values() if inspect.isfunction(m))
        hidden = {*members, *(name for code in codes for name in code.co_names)}
        own = (getattr(type(trainer), name) for name in ("compute_loss", "training_step"))
        names_its_data = any("train_dataset" in inspect.unwrap(m).__code__.co_names for m in own)
        return [
            Found("trainer", Entries("trainer", vars(trainer), hidden)),
            Found("model", self.model),
            Found("trainer.train_dataset", trainer.train_dataset if names_its_data else None),
            Found("compute_loss_func", trainer.compute_loss_func),
            Found("Trainer", type(trainer)),
        ]

    def callbacks(self) -> list[Any]:
        return self.trainer.callback_handler.callbacks

    def step_hooks(self) -> list[tuple[Any, str]]:
        pairs = itertools.product(self.callbacks(), HOOKS)
        return [pair for pair in pairs if overrides(pair[0], transformers.TrainerCallback, pair[1])]

    def position(self) -> Position:
        return Position(self.trainer.state.global_step, self.trainer.state.epoch, self.num_items)

    def move_to(self, position: Position) -> None:
        self.trainer.state.global_step, self.trainer.state.epoch, self.num_items = position

    @contextmanager
    def intercepting(self, journal: Journal, in_fp32: bool) -> Iterator[None]:
        trainer = self.trainer
        with ExitStack() as stack:
            stack.enter_context(shadowed(trainer, log=journal.log(trainer.log)))
            for callback, hook in self.step_hooks():
                once = journal.callback((id(callback), hook), getattr(callback, hook))
                stack.enter_context(shadowed(callback, **{hook: once}))
            if in_fp32:  # Accelerate has wrapped `forward` in autocast.
                stack.enter_context(shadowed(self.model, forward=self.model._original_forward))
            yield

    def prepare(self, window: Window, position: Position, agree: Agree) -> None:
        """A mean over tokens has to count those that are left."""
        trainer, num_items = self.trainer, position.num_items
        if num_items is not None and not all(agree(window.is_whole)):
            with shadowed(trainer.args, average_tokens_across_devices=False):
                own = trainer._get_num_items_in_batch(window.parts, trainer.args.device)
            counts = agree(0.0 if own is None else float(own.flatten()[0]))
            if trainer.args.average_tokens_across_devices:  # In a probe, one rank stands for all.
                total = sum(counts) * trainer.args.world_size / len(counts)
                own = torch.full_like(num_items, total)
            num_items = own
        self._window = len(set(window.places)), num_items
        self._losses = []

    def passes(self, batch: Any, piece: Piece) -> tuple[Tensor | None, Any]:
        trainer, own = self.trainer, self.trainer.accelerator.backward
        batches, num_items = self._window
        # The trainer ignores its divisor when the loss is already divided by the step's count of
        # tokens. A share that an experiment has determined therefore multiplies the loss.
        factor, divisor = (piece.share, batches) if piece.is_weighed else (1, batches / piece.share)

        def backward(loss: Tensor, **kwargs: Any) -> None:
            piece.backward(loss if factor == 1 else loss * factor, lambda loss: own(loss, **kwargs))

        with (
            shadowed(trainer, current_gradient_accumulation_steps=divisor),
            shadowed(trainer.accelerator, backward=backward),
        ):
            loss = self._training_step(trainer.model_wrapped, batch, num_items) * factor
        self._losses.append(loss)
        return loss * batches, loss

    def update(self) -> tuple[Any, list[Tensor]]:
        """Returns the gradient norm, and the losses that the trainer would have added up."""
        trainer, model = self.trainer, self.trainer.model_wrapped
        with shadowed(trainer.accelerator.gradient_state, sync_gradients=True):
            norm = self._clip(model) if trainer.args.max_grad_norm > 0 else None
            norm = self._grad_norm(model, grad_norm=norm)
            self._fire("on_pre_optimizer_step")
            self._step()
            self._fire("on_optimizer_step")
        return norm, self._losses

    def schedulers(self) -> list[Any]:
        return [self.trainer.lr_scheduler]

    def data_sets(self) -> tuple[Any, Any] | None:
        trainer = self.trainer
        has_one = trainer.args.eval_strategy != "no" and not isinstance(trainer.eval_dataset, dict)
        return (trainer.train_dataset, trainer.eval_dataset) if has_one else None

    def tell(self, course: Course) -> None:
        args = self.trainer.args
        for entry in self.trainer.state.log_history:  # It also has those before a resume.
            if metrics := {name: v for name, v in entry.items() if name.startswith("eval_")}:
                course.add_validation(entry["step"], metrics)
        if metric := args.metric_for_best_model:
            mode = "max" if args.greater_is_better else "min"
            course.chosen = {f"eval_{metric.removeprefix('eval_')}": mode}
        saved = {path.name: path for path in Path(args.output_dir).glob("checkpoint-*")}
        course.checkpoint_of = lambda step, metric: saved.get(f"checkpoint-{step}")

    def save(self, folder: Path) -> None:
        trainer = self.trainer
        aside = {"output_dir": str(folder), "save_total_limit": 1, "push_to_hub": False}
        best = {"best_model_checkpoint": trainer.state.best_model_checkpoint}
        with shadowed(trainer.args, **aside), shadowed(trainer.state, **best):
            trainer._save_checkpoint(trainer.model, None)

    def report(self, values: dict[str, float]) -> None:
        with shadowed(self.trainer.control, should_log=False):  # Logging clears that flag.
            # A subclass's `log` may average its running metrics, and empty them.
            transformers.Trainer.log(self.trainer, values)

    def _fire(self, hook: str) -> None:
        trainer = self.trainer
        trainer.control = self._events[hook](trainer.args, trainer.state, trainer.control)
