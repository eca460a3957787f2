"""What NVIDIA's driver says about the GPUs, and which build of torch suits them."""

import os
import subprocess
from contextlib import suppress
from typing import NamedTuple

QUERY = "nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"
ANSWER_S = 20
OLDEST_DRIVER = {"12": 525, "13": 580}  # For each major version of CUDA.
# torch's builds, the oldest first, with the compute capabilities that they have kernels for.
BUILDS = {"12.6": (5.0, 9.0), "13.0": (7.5, 12.1)}


class Gpu(NamedTuple):
    name: str
    driver: int
    capability: float


def installed_gpus() -> list[Gpu]:
    """Also those that torch cannot see, unless the user has hidden them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        table = subprocess.run(QUERY, capture_output=True, text=True, timeout=ANSWER_S, check=True)
        rows = (line.rsplit(", ", 2) for line in table.stdout.splitlines())
        return [Gpu(name, int(driver.split(".")[0]), float(cc)) for name, driver, cc in rows]
    return []


def what_to_install(gpu: Gpu, built_for: str | None) -> str | None:
    """Why a torch for this version of CUDA does not suit the GPU, and the cure. None if it does."""
    major = (built_for or "").partition(".")[0]
    own = BUILDS.get(built_for or "")
    if built_for is None:
        why = "this torch is built for the CPU alone"
    elif gpu.driver < OLDEST_DRIVER.get(major, 0):
        why = f"its driver, {gpu.driver}, is too old for this torch's CUDA {built_for}"
    elif own and not own[0] <= gpu.capability <= own[1]:
        why = f"this torch has no kernels for its compute capability, {gpu.capability}"
    else:
        return None
    fitting = [version for version, (low, high) in BUILDS.items() if low <= gpu.capability <= high]
    if not fitting:
        return f"{why}, and no current build supports it."
    runnable = [version for version in fitting if gpu.driver >= OLDEST_DRIVER[version[:2]]]
    build = runnable[-1] if runnable else fitting[0]
    driver = "" if runnable else f"driver {OLDEST_DRIVER[build[:2]]} or later, and "
    return f"{why}. Install {driver}torch's build for CUDA {build} (cu{build.replace('.', '')})."
