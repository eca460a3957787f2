"""record.json: what each attempt at a run was started with, and on what."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch

from harness import __version__
from harness.process.code_owners import owner_of
from harness.process.secrets import command_without_secrets, without_secrets
from harness.state import files
from harness.state.run_folder import FORMAT, RunFolder, RunInfo
from harness.step.module import TrainModule

GIT_TIMEOUT_S = 5
MAX_CHANGED = 50
MAX_GROUPS = 8  # Of an optimizer. Layer-wise rates make one for each layer.
MAX_DEPTH, MAX_ITEMS = 6, 300  # Of the arguments, which may hold a whole vocabulary.
CODE = ".py", ".yaml", ".yml"  # A new file of these kinds may be a part of what ran.

Attempt = dict[str, Any]


def describe_attempt(info: RunInfo, module: TrainModule, processes: int) -> Attempt:
    optimizers = [
        {
            "class": type(each).__name__,
            "groups": list(map(_settings, each.param_groups[:MAX_GROUPS])),
        }
        for each in module.optimizers
    ]
    arguments = {"model": type(module.model).__name__, "optimizers": optimizers} | info.arguments()
    return {
        "started": datetime.now().astimezone().isoformat(sep=" ", timespec="milliseconds"),
        "step": module.state.step,
        "entry": info.entry,
        "command": command_without_secrets(info.command or sys.orig_argv),
        "folder": _working_folder(),
        "git": _git(),
        "arguments": without_secrets(_plain(arguments, MAX_DEPTH)),
        "hardware": _hardware(module.device) | {"processes": processes},
        "packages": _packages(),
    }


def write_record(folder: RunFolder, attempt: Attempt) -> None:
    """After the earlier attempts, unless the file is damaged."""
    earlier = []
    with suppress(files.Damaged, TypeError, KeyError):
        stored = folder.read_json(folder.record, ["attempts"]) or {"attempts": []}
        earlier = [each for each in stored["attempts"] if each["started"] != attempt["started"]]
    content = {"format": FORMAT, "attempts": [*earlier, attempt]}
    files.write_text(folder.record, files.to_json(content, indent=1))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _plain(value: Any, depth: int) -> Any:
    """An object is given by its class alone, since its text could hold anything."""
    if isinstance(value, dict) and depth:
        return {
            str(key): _plain(inner, depth - 1) for key, inner in islice(value.items(), MAX_ITEMS)
        }
    if isinstance(value, list | tuple) and depth:
        return [_plain(inner, depth - 1) for inner in value[:MAX_ITEMS]]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike | torch.dtype | torch.device):
        return str(value)
    is_a_number = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_a_number else type(value).__name__


def _working_folder() -> str | None:
    with suppress(OSError):  # It may have been deleted.
        return os.getcwd()
    return None


def _git() -> dict[str, Any] | None:
    """Of the repository that holds the user's script, or else the working folder."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    is_own = script.suffix == ".py" and owner_of(str(script)) == "user"
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-renames"]
    try:
        output = subprocess.run(
            [*command, "-z"],
            cwd=script.parent if is_own else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=GIT_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    lines = os.fsdecode(output).split("\0")
    head = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# branch."))
    changed = [line.split(" ", 8)[-1] for line in lines if line.startswith(("1 ", "u "))]
    changed += [line[2:] for line in lines if line.startswith("? ") and line.endswith(CODE)]
    return {
        "commit": head.get("branch.oid"),
        "branch": head.get("branch.head"),
        "is_changed": bool(changed),
        "changed": changed[:MAX_CHANGED],
    }


def _hardware(device: torch.device) -> dict[str, Any]:
    found = {
        "system": f"{platform.system()} {platform.release()} ({platform.machine()})",
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        "device": str(device),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found |= {"gpu": card.name, "gpu_memory_gb": round(card.total_memory / 2**30, 1)}
        found |= {"cuda": torch.version.cuda}
    return found


def _packages() -> dict[str, str]:
    """From the names of their folders. Reading their metadata would delay each start by 0.2 s."""
    found = {"python": platform.python_version(), "healing_harness": __version__}
    for folder in sys.path:
        with suppress(OSError):
            for path in sorted(Path(folder).glob("*-*.*-info")):
                name, version, *_ = path.stem.split("-")
                found.setdefault(name.lower(), version)
    return found
