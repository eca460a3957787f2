"""`harness replay`: rebuild a bundle's task, and run its failing step."""

from pathlib import Path

from harness.cli.build import build_recipe, build_task
from harness.cli.trust import require_trust
from harness.errors import EXIT_FAILED, InputError
from harness.postmortem.bundle import HAS_LOSS_FN, Bundle
from harness.postmortem.replay import replay_task
from harness.process.output import say


def replay(folder: Path, trust: bool, debug: bool, device: str) -> int:
    """Exits with 0 if the fault reproduced."""
    bundle = Bundle.open(folder)
    code, entry = bundle.manifest["code"], bundle.manifest["entry"]
    if not code:
        advice = f"Call harness.replay({str(folder)!r}, model, loss_fn) there."
        raise InputError(
            f"This run came from harness.{entry}, so only your program can build its model. "
            + (advice if entry in HAS_LOSS_FN else f"Use: harness run --replay {folder} SCRIPT")
        )
    require_trust(code, bundle.folder, trust)
    task = build_task(build_recipe(code["recipe"]), code["model"], bundle.manifest["labels"])
    result = replay_task(bundle, task, device, debug)
    say(result)
    return 0 if result.reproduced else EXIT_FAILED
