"""`harness replay`: rebuild a bundle's task, and run its failing step."""

from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from harness.cli import EXIT_FAILED
from harness.cli.build import build_recipe, build_task
from harness.cli.compose import flatten
from harness.errors import InputError
from harness.postmortem.bundle import Bundle
from harness.postmortem.replay import replay_task


def replay(folder: Path, trust: bool, debug: bool, device: str) -> int:
    """Exits with 0 if the fault reproduced."""
    bundle = Bundle.open(folder)
    code = bundle.manifest.get("code")
    if not code:
        raise InputError(
            "This run came from harness.fit, so only your program can build its model. "
            f"Call harness.replay({str(folder)!r}, model, loss_fn) there."
        )
    if "${" in str(code):  # OmegaConf would evaluate it.
        raise InputError(f"{bundle.folder} has been altered: its config holds an interpolation.")
    if (foreign := _targets(code) - _own_targets()) and not trust:
        raise InputError(
            f"A replay has to import and run {', '.join(sorted(foreign))}. "
            "If you trust that code and this bundle, add --trust."
        )
    task = build_task(build_recipe(code["recipe"]), code["model"], bundle.manifest["labels"])
    result = replay_task(bundle, task, device, debug)
    print(result)
    return 0 if result.reproduced else EXIT_FAILED


def _targets(config: dict[str, Any]) -> set[str]:
    return {str(value) for key, value in flatten(config) if key.endswith("_target_")}


def _own_targets() -> set[str]:
    """Exactly those in our configs. A prefix would let in whatever our modules import."""
    conf = resources.files("harness.conf")
    configs = [file for group in ("recipe", "model") for file in (conf / group).iterdir()]
    return {target for file in configs for target in _targets(yaml.safe_load(file.read_bytes()))}
