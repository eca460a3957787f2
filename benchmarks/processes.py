"""Step time in two processes, against DistributedDataParallel, in alternating runs.

torchrun --standalone --nproc-per-node 2 -m benchmarks.processes
"""

import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from harness.recipes.vision.models import SmallResNet
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

import harness
from benchmarks.setups import image_loss

BATCH, STEPS, WARM_UP, ROUNDS = 32, 30, 5, 5


def step_seconds(ours: bool, data: Any) -> float:
    torch.manual_seed(0)
    model: nn.Module = SmallResNet(10, widths=[32, 96, 128], depths=[0, 1, 1])
    optimizer, times = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []

    def loss(model: nn.Module, batch: Any) -> Tensor:
        times.append(time.perf_counter())
        return image_loss(model, batch)

    if ours:
        with tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {"run_dir": folder, "device": "cpu", "quiet": True}
            harness.fit(model, optimizer, loss, data, batch_size=BATCH, max_epochs=1, **options)
            dist.barrier()
    else:
        model = nn.parallel.DistributedDataParallel(model)
        for batch in DataLoader(data, BATCH, sampler=DistributedSampler(data)):
            optimizer.zero_grad()
            loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    count = BATCH * STEPS * dist.get_world_size()
    data = list(zip(torch.randn(count, 3, 32, 32), torch.randint(10, (count,)), strict=True))
    pairs = [(step_seconds(True, data), step_seconds(False, data)) for _ in range(ROUNDS)]
    ratios = [ours / theirs for ours, theirs in pairs]
    if dist.get_rank() == 0:
        print(
            f"{statistics.fmean(ratios):.2f} ± {statistics.stdev(ratios):.2f} times the "
            f"{1000 * statistics.fmean(theirs for _, theirs in pairs):.0f} ms of a DDP step"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
