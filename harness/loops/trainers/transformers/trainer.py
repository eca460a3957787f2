"""The subclass: its options, what it refuses, and its checkpoints."""

from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import DistributedType

from harness.errors import InputError
from harness.loops.driver import loop_settings
from harness.loops.trainers.link import new_folder
from harness.loops.trainers.transformers.training import Training
from harness.reporting.summary import Summary
from harness.state.tensor_files import load_tensors, save_tensors
from harness.trainer.options import Heal

FILE = "healing_state.pt"  # In a checkpoint's folder.
SHARDING = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "XLA": "XLA", "MEGATRON_LM": "Megatron-LM"}


class Trainer(transformers.Trainer):
    """Takes the arguments of the Transformers `Trainer`, and heals its runs.

    Args:
        heal: On or off, a policy's name, or any `heal.*` settings.
        run_dir: For the run's logs and post-mortem. By default a new folder in
            `output_dir/harness`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        heal: Heal = True,
        run_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        loop_settings(heal)  # A wrong setting raises now, and not at the first step.
        _refuse(args and _obstacle_in(args))
        super().__init__(model, args, *others, **kwargs)
        self.start_healing(heal, run_dir)

    def start_healing(self, heal: Heal, run_dir: str | Path | None) -> None:
        """The rest of `__init__`. `harness run` calls it on a trainer that a script has made."""
        _refuse(_obstacle_in(self.args))
        # `accelerate launch` can turn these on from outside the program.
        _refuse(SHARDING.get(DistributedType(self.accelerator.distributed_type).name))
        _refuse(self.is_model_parallel and "a model on several devices")
        if self.args.n_gpu > 1:  # Its replicas run in threads, and share their hooks.
            raise InputError(
                "With several GPUs, this Trainer would use nn.DataParallel, which is not healed. "
                "Start it with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        self.heal = heal
        self.run_dir = run_dir
        self.summary: Summary | None = None  # Of the last `train`.
        self._training: Training | None = None

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        resumed = kwargs.get("resume_from_checkpoint")
        file = Path(resumed, FILE) if resumed else None
        saved = load_tensors(file) if file and file.exists() else None
        folder = Path(self.run_dir or new_folder(str(self.args.output_dir)))
        self._training = training = Training(self, folder, self.heal, saved)
        try:
            with training.healing():
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._training = None
            self.summary = training.run.summary if training.run else None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = self._training and self._training.run
        if run and run.driver.is_open:
            run.check()
            if self.args.should_save and not self.args.save_only_model:
                # The healing state is written first, so that no complete checkpoint lacks it.
                folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                save_tensors(folder / FILE, run.healing_state())
        super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        run = self._training and self._training.run
        # A callback may call this on one rank alone, and a check needs them all.
        if run and run.driver.is_open and not (_internal_call or run.is_busy or run.adapter.ddp):
            run.check()
        super().save_model(output_dir, _internal_call)


def _obstacle_in(args: Any) -> str | None:
    optimizer = getattr(args.optim, "value", args.optim)
    found = {
        "DeepSpeed": args.deepspeed,
        "FSDP": args.fsdp,
        "a parallelism_config": args.parallelism_config,
        f"optim={optimizer}, which updates inside the backward pass": "lomo" in optimizer
        or "layerwise" in optimizer,
    }
    return next((name for name, is_on in found.items() if is_on), None)


def _refuse(obstacle: object) -> None:
    if obstacle:
        raise InputError(f"Healing does not work with {obstacle}. Use Transformers' own Trainer.")
