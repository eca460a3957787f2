"""`harness doctor`: what holds on this machine, as a table for a bug report."""

import os
import platform
import sys
from collections.abc import Callable, Iterator

import torch

from harness.devices.choice import choose_device, gpu_obstacle
from harness.devices.nvidia import installed_gpus
from harness.doctor.faults import FAULT_TESTS
from harness.errors import EXIT_FAILED, describe
from harness.numerics.self_tests import KERNEL_TESTS, NotApplicable
from harness.postmortem.bundle import versions

FAILED = "FAILED"


def doctor(device: list[str] | None) -> int:
    obstacle = None if device else gpu_obstacle()
    names = device or ["cpu", *([] if obstacle else _accelerators())]
    devices = list(map(choose_device, names))
    about = versions() | {"cudnn": torch.backends.cudnn.version(), "system": platform.platform()}
    print(", ".join(f"{name} {version}" for name, version in about.items() if version))
    print("Devices:", "; ".join(map(_describe, devices)), flush=True)
    rows = [("cuda", "usable", FAILED, obstacle)] if obstacle else []
    for each in devices:
        print(f"Testing {each} ...", file=sys.stderr, flush=True)
        choose_device(str(each))  # Makes it the current one.
        tests = KERNEL_TESTS | FAULT_TESTS
        rows += [(str(each), name, *_result(test, each)) for name, test in tests.items()]
    print("", *_table([("Device", "Test", "Result", "Detail"), *rows]), sep="\n")
    return EXIT_FAILED if any(row[2] == FAILED for row in rows) else 0


def _accelerators() -> list[str]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count()
    return [f"{kind.type}:{index}" for index in range(count)] if kind else []


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu ({os.cpu_count()} cores)" if device.type == "cpu" else str(device)
    gpu = torch.cuda.get_device_properties(device)
    facts = gpu.name, f"{gpu.total_memory / 2**30:.0f} GiB", f"capability {gpu.major}.{gpu.minor}"
    drivers = (f"driver {each.driver}" for each in installed_gpus()[:1])
    return f"{device} ({', '.join([*facts, *drivers])})"


def _result(test: Callable[[torch.device], str], device: torch.device) -> tuple[str, str]:
    try:
        return "ok", test(device)
    except NotApplicable as why:
        return "skipped", str(why)
    except Exception as error:
        return FAILED, describe(error)


def _table(rows: list[tuple[str, str, str, str]]) -> Iterator[str]:
    """In Markdown."""
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        yield "| " + " | ".join(map(str.ljust, row, widths)) + " |"
