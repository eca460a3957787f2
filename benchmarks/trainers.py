"""The harness and its peers, each set up as its own documentation advises."""

import contextlib
import io
import itertools
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import harness
from benchmarks.jobs import Result
from benchmarks.setups import STEPS, Setup, pad_clips


@dataclass
class Problem:
    setup: Setup
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[Any, Any], Tensor]
    data: Any
    seed: int
    steps: int = STEPS
    logs: bool = False  # Whether a peer keeps its default logger and progress bar.

    @property
    def clip(self) -> float | None:
        return self.setup.clip

    def loader(self) -> DataLoader[Any]:
        order = torch.Generator().manual_seed(self.seed)
        return DataLoader(self.data, self.setup.batch_size, shuffle=True, generator=order)

    def scheduler(self) -> LambdaLR | None:
        return LambdaLR(self.optimizer, self.setup.schedule) if self.setup.cosine else None


def add_gradient_noise(model: nn.Module, size: float = 1e-3) -> None:
    """As from kernels that are not deterministic: no seed or rollback repeats this noise."""
    generator = torch.Generator().manual_seed(0)
    for param in model.parameters():
        param.register_hook(lambda g: g * (1 + size * torch.randn(g.shape, generator=generator)))


def run_harness(problem: Problem, exclude: list[Any] | None = None, **options: Any) -> Result:
    setup = problem.setup
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "exclude.jsonl").write_text("\n".join(map(json.dumps, exclude or [])))
        with contextlib.suppress(harness.TrainingFailed):
            harness.fit(
                *(problem.model, problem.optimizer, problem.loss, problem.data),
                batch_size=setup.batch_size,
                max_steps=STEPS,
                seed=problem.seed,
                run_dir=folder,
                collate_fn=pad_clips if setup.speech else None,
                schedule=setup.schedule,
                clip=setup.clip,
                exclude=folder / "exclude.jsonl" if exclude else None,
                device="cpu",
                quiet=True,
                **options,
            )
        summary = json.loads((folder / "summary.json").read_text())
        for log in ("quarantine", "incidents"):
            lines = (folder / f"{log}.jsonl").read_text().splitlines()
            summary[f"{log}_log"] = [json.loads(line) for line in lines]
    return summary | {"score": None if summary["error"] else setup.score(problem.model)}


def _loop(problem: Problem, skip: Callable[[Tensor], bool]) -> None:
    model, optimizer, scheduler = problem.model, problem.optimizer, problem.scheduler()
    for batch in itertools.islice(problem.loader(), problem.steps):
        optimizer.zero_grad()
        loss = problem.loss(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), problem.clip or float("inf"))
        if not skip(loss):
            optimizer.step()
        if scheduler:
            scheduler.step()


def plain(problem: Problem) -> None:
    _loop(problem, lambda loss: False)


def skipping(problem: Problem) -> None:
    """A careful engineer's: a batch that raises or is not finite is dropped without a trace."""
    model, optimizer, scheduler = problem.model, problem.optimizer, problem.scheduler()
    batches, limit = iter(problem.loader()), problem.clip or float("inf")
    for _ in range(problem.steps):
        optimizer.zero_grad()
        statistics = [buffer.clone() for buffer in model.buffers()]
        try:
            loss = problem.loss(model, next(batches))
            loss.backward()
            is_sound = (
                loss.isfinite() & nn.utils.clip_grad_norm_(model.parameters(), limit).isfinite()
            )
        except Exception:
            is_sound = torch.tensor(False)
        if is_sound:
            optimizer.step()
        else:
            for buffer, before in zip(model.buffers(), statistics, strict=True):
                buffer.copy_(before)
        if scheduler:
            scheduler.step()


def arc_training(problem: Problem) -> None:
    import arc

    controller = arc.Controller(problem.model, problem.optimizer)

    def skip(loss: Tensor) -> bool:
        action = controller.step(loss)
        if action.unrecoverable:  # Its documentation says to stop.
            raise RuntimeError("unrecoverable")
        return bool(action.should_skip)

    _loop(problem, skip)


def lightning(problem: Problem, healed: bool = False) -> harness.Summary | None:
    import lightning as L

    from harness.integrations.lightning import Trainer

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = problem.model

        def training_step(self, batch: Any, index: int) -> Tensor:
            loss = problem.loss(self.model, batch)
            self.log("loss", loss, batch_size=1)
            return loss

        def configure_optimizers(self) -> Any:
            scheduler = problem.scheduler()
            each_step = [{"scheduler": scheduler, "interval": "step"}] if scheduler else []
            return [problem.optimizer], each_step

    with tempfile.TemporaryDirectory() as folder:
        trainer = (Trainer if healed else L.Trainer)(
            accelerator="cpu",
            max_steps=problem.steps,
            gradient_clip_val=problem.clip,
            default_root_dir=folder,
            barebones=not problem.logs,
            # Two of its default bars cannot share a process.
            callbacks=[L.pytorch.callbacks.TQDMProgressBar()] if problem.logs else None,
        )
        trainer.fit(Module(), problem.loader())
    return getattr(trainer, "summary", None)


def transformers_trainer(problem: Problem, healed: bool = False) -> harness.Summary | None:
    import transformers

    from harness.integrations.transformers import Trainer

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = problem.model

        def forward(self, batch: Any) -> dict[str, Tensor]:
            return {"loss": problem.loss(self.model, batch)}

    base: Any = Trainer if healed else transformers.Trainer

    class WithOurOrder(base):
        def get_train_dataloader(self) -> DataLoader[Any]:
            loader = problem.loader()
            collate = loader.collate_fn
            loader.collate_fn = lambda items: {"batch": collate(items)}
            return self.accelerator.prepare(loader)

    scheduler = problem.scheduler() or LambdaLR(problem.optimizer, lambda step: 1)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=problem.steps,
            max_grad_norm=problem.clip or 0,
            save_strategy="no",
            disable_tqdm=not problem.logs,
        )
        trainer = WithOurOrder(Model(), args, optimizers=(problem.optimizer, scheduler))
        trainer.train()
    return getattr(trainer, "summary", None)


def speechbrain(problem: Problem) -> None:
    import speechbrain as sb

    scheduler = problem.scheduler()

    class Brain(sb.Brain):
        def compute_forward(self, batch: Any, stage: Any) -> Tensor:
            return problem.loss(self.modules.model, batch)

        def compute_objectives(self, loss: Tensor, batch: Any, stage: Any) -> Tensor:
            return loss

        def on_fit_batch_end(self, batch: Any, outputs: Any, loss: Any, should_step: bool) -> None:
            if scheduler:
                scheduler.step()

    options = {"device": "cpu", "max_grad_norm": problem.clip or float("inf")}
    options["optimizer_step_limit"] = problem.steps
    brain = Brain({"model": problem.model}, lambda params: problem.optimizer, run_opts=options)
    loader = problem.loader()
    # `fit` ends its epoch only when the loader does.
    batches = list(itertools.islice(loader.batch_sampler or (), problem.steps))
    cut = DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
    brain.fit(range(1), cut, progressbar=problem.logs)


LIBRARIES = {"Lightning": lightning, "Transformers": transformers_trainer}
PEERS: dict[str, Callable[[Any], object]] = {
    "plain loop": plain,
    "skipping loop": skipping,
    "Lightning": lightning,
    "SpeechBrain": speechbrain,
    "arc-training": arc_training,
}


@contextlib.contextmanager
def silence() -> Iterator[None]:
    logging.disable(logging.CRITICAL)
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield


def run_in_host(name: str, problem: Problem) -> Result:
    try:
        with silence():
            summary = LIBRARIES[name](problem, True)
    except harness.TrainingFailed as error:
        return {"score": None, "error": repr(error)[:200], "incidents": {"unhealable": 1}}
    assert summary is not None
    return asdict(summary) | {"score": problem.setup.score(problem.model)}


def run_peer(name: str, problem: Problem) -> Result:
    try:
        with silence():
            PEERS[name](problem)
    except ImportError:
        raise SystemExit("The peers are missing: pip install -e '.[dev,peers]'") from None
    except Exception as error:
        return {"score": None, "error": repr(error)[:200]}
    return {"score": problem.setup.score(problem.model)}
