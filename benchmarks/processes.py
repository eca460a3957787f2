"""Step time against stock DDP and stock FSDP2, and a rank's memory under each engine.

python -m benchmarks.processes step      two ranks on loopback
python -m benchmarks.processes memory    four ranks, and 100 million parameters
"""

import argparse
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness.recipes.vision.models import SmallResNet
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import harness
from benchmarks.turns import take_turns
from harness.devices.allocator import keep_freed_memory
from harness.state.registry import StateRegistry
from harness.step.parallel.splitting import blocks

WARM_UP = 10
# Multiples of 50, so that they hold their share of snapshots, with those checks and checksums.
STEPS = {"CNN": 300, "Transformer": 50}


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True)
        self.embedding, self.head = nn.Embedding(1000, width), nn.Linear(width, 10)
        self.layers = nn.Sequential(*(layer(norm_first=True) for _ in range(depth)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(tokens)).mean(1))


# Each has its model, a function that draws so many inputs, and its batch size.
SUBJECTS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor], int]] = {
    "CNN": (
        partial(SmallResNet, 10, widths=[32, 96, 128], depths=[0, 1, 1]),
        lambda count: torch.randn(count, 3, 32, 32),
        32,
    ),
    "Transformer": (partial(Transformer, 384, 6), lambda n: torch.randint(1000, (n, 64)), 8),
    "large": (partial(Transformer, 1024, 8), lambda n: torch.randint(1000, (n, 8)), 2),
}


def _loss(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def _set_up(subject: str, steps: int) -> tuple[nn.Module, Any, int]:
    make, draw, size = SUBJECTS[subject]
    torch.manual_seed(0)
    inputs = draw(size * steps * dist.get_world_size())
    labels = inputs.flatten(1)[:, 0].abs().long() % 10
    return make(), list(zip(inputs, labels, strict=True)), size


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def ours(subject: str, shard: bool, steps: int, tick: Callable[[], object], **options: Any) -> Any:
    model, data, size = _set_up(subject, steps)

    def loss(model: nn.Module, batch: Any) -> Tensor:
        if torch.is_grad_enabled():
            tick()
        return _loss(model, batch)

    folder = Path(os.environ["RUNS"], f"{subject}-{shard}")
    options |= {"batch_size": size, "max_epochs": 1, "device": "cpu", "quiet": True}
    options |= {"clip": 1.0, "shard": shard}
    return harness.fit(model, _adam(model), loss, data, run_dir=folder, **options)


def stock(subject: str, shard: bool, steps: int, tick: Callable[[], object]) -> None:
    model, data, size = _set_up(subject, steps)
    model.to(memory_format=torch.contiguous_format if shard else torch.preserve_format)
    for unit in (*blocks(model), model) if shard else ():
        fully_shard(unit)
    model = model if shard else nn.parallel.DistributedDataParallel(model)
    optimizer = _adam(model)
    for batch in DataLoader(data, size, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        tick()
        _loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def compare(subject: str, shard: bool) -> str:
    """The two take turns of two steps each, so that the machine's moods hit both alike."""
    steps, fifth = WARM_UP + STEPS[subject] + 1, STEPS[subject] // 5
    trainers = {each.__name__: partial(each, subject, shard, steps) for each in (ours, stock)}
    seconds = {name: each[WARM_UP + 1 : steps] for name, each in take_turns(trainers).items()}
    fifths = [
        sum(seconds["ours"][start : start + fifth]) / sum(seconds["stock"][start : start + fifth])
        for start in range(0, 5 * fifth, fifth)
    ]
    ratio, error = sum(seconds["ours"]) / sum(seconds["stock"]), statistics.stdev(fifths) / 5**0.5
    engine, step_ms = "FSDP2" if shard else "DDP", 1000 * statistics.fmean(seconds["stock"])
    return f"{subject}: {ratio:.3f} ± {error:.3f} times the {step_ms:.0f} ms of a {engine} step"


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def memory(shard: bool) -> str:
    """The peak, from building the model to the last checkpoint, less the idle process."""
    ours("CNN", shard, 2, lambda: None)  # The idle process has loaded all its libraries.
    idle, timed = _megabytes("VmRSS"), dict[str, list[float]](snapshot=[], restore=[])

    def timing(name: str, method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments)
            timed[name].append(time.perf_counter() - start)
            return result

        return call

    for name in timed:
        setattr(StateRegistry, name, timing(name, getattr(StateRegistry, name)))
    ours("large", shard, 6, lambda: None, heal={"snapshot_every_steps": 2, "keep_snapshots": 2})
    peaks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, _megabytes("VmHWM") - idle)
    engine, last = "sharded" if shard else "replicated", timed["snapshot"][-1]
    return f"{engine}: {min(peaks):,.0f} to {max(peaks):,.0f} MB a rank, a snapshot {last:.2f} s"


def as_a_rank(what: str) -> None:
    dist.init_process_group("gloo")
    lines: Iterator[str]
    if what in ("replicated", "sharded"):
        lines = map(memory, [what == "sharded"])
    else:
        keep_freed_memory()
        lines = itertools.starmap(compare, itertools.product(["CNN", "Transformer"], [False, True]))
    for line in lines:
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(what: str, ranks: int) -> None:
    port = free_port()
    with tempfile.TemporaryDirectory() as runs:
        common = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        common |= {"MASTER_ADDR": "127.0.0.1", "RUNS": runs}
        common |= {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
        command = [sys.executable, "-m", "benchmarks.processes", what]
        processes = [
            subprocess.Popen(command, env=os.environ | common | {"RANK": str(rank)})
            for rank in range(ranks)
        ]
        for process in processes:
            process.wait()


def main() -> None:
    if "RANK" in os.environ:
        return as_a_rank(sys.argv[1])
    parser = argparse.ArgumentParser("python -m benchmarks.processes")
    parser.add_argument("what", choices=["step", "memory"])
    for what in {"step": ["step"], "memory": ["replicated", "sharded"]}[parser.parse_args().what]:
        launch(what, 2 if what == "step" else 4)
    return None


if __name__ == "__main__":
    main()
