"""Choose the device, and prove with a real operation that it works."""

import logging
import os
import warnings

import torch

from harness.devices.nvidia import installed_gpus, what_to_install
from harness.errors import InputError, describe

log = logging.getLogger(__name__)

_explained: set[str] = set()  # A run chooses its device more than once.


def choose_device(name: str) -> torch.device:
    if name != "auto":
        return _open(name)
    if obstacle := gpu_obstacle():
        if obstacle not in _explained:
            _explained.add(obstacle)
            log.warning("%s Running on the CPU.", obstacle)
        return _open("cpu")
    return _open("cuda" if torch.cuda.is_available() else "cpu")


def gpu_obstacle() -> str | None:
    """Why this machine's NVIDIA GPU cannot be used. None if it can, or if there is none."""
    if shortage := _too_few_gpus():
        return shortage
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning.
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                _probe(_own("cuda"))
                return None
            reason = str(caught[0].message).partition(". ")[0] if caught else ""
        except RuntimeError as error:
            reason = describe(error)
    gpus = installed_gpus()
    if not (gpus or torch.cuda.is_available()):
        return None
    advice = what_to_install(gpus[0], torch.version.cuda) if gpus else None
    about = f"The GPU ({gpus[0].name})" if gpus else "The GPU"
    return f"{about} cannot be used: " + (advice or f"{reason or 'torch does not see it'}.")


def require_alive(device: torch.device) -> None:
    """Raise CUDA's own error if the context is lost. It repeats that at every call."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def _too_few_gpus() -> str | None:
    """An error message if this machine has more processes than GPUs.

    Every rank must reach the same answer, or those with a GPU would wait in NCCL for the others.
    """
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes == 1 or not 0 < (gpus := torch.cuda.device_count()) < processes:
        return None
    return f"{processes} processes need a GPU each, and this machine has {gpus}. Start fewer."


def _open(name: str) -> torch.device:
    if name == "cuda" and (shortage := _too_few_gpus()):
        raise InputError(shortage)
    try:
        device = _probe(_own(name))
    except (RuntimeError, AssertionError, ImportError) as error:
        obstacle = gpu_obstacle() if name.startswith("cuda") else None
        absent = f"The device {name} is not available ({describe(error)}). Try auto or cpu."
        raise InputError(obstacle or absent) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _own(name: str) -> str:
    """Under torchrun, each process has its own GPU."""
    rank = os.environ.get("LOCAL_RANK")
    return f"cuda:{rank}" if name == "cuda" and rank else name


def _probe(name: str) -> torch.device:
    """An empty tensor launches no kernel, so it would not show that the kernels are missing."""
    ones = torch.ones(2, device=name)
    ones.sum().item()
    return ones.device
