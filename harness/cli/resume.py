"""A resumed run's config, back from its folder, and what may change in it."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from harness.cli.arguments import AUGMENT_PATHS, is_sweep, literal
from harness.cli.compose import GROUPS
from harness.config import flatten
from harness.errors import InputError
from harness.state.run_folder import RunFolder

RESUMED = "resumed_run"
# Any other change would make the checkpoint belong to a different run.
MAY_CHANGE_ON_RESUME = (
    *("optim.lr", "schedule.", "clip.", "trainer.", "heal.", "drill."),
    *("data.worker", "data.cache", "data.train", "data.valid", "data.exclude", "data.root"),
    *("data.allow_commands", "data.encoding", "callback", "trackers", "init_from"),
    *(f"recipe.augment.{key}" for key in AUGMENT_PATHS),
)
KERNEL_CHOICE = "_backend"  # A recipe key with this suffix chooses a kernel, and may change too.


def prepare_resume(run: RunFolder, stored: dict[str, Any], arguments: list[str]) -> list[str]:
    """Arguments that make the run's own config the primary one, and its folder the run folder."""
    if "recipe" not in stored:
        raise InputError(f"{run.path} comes from a program of your own. Resume it there.")
    if is_sweep(arguments):
        raise InputError("To continue a sweep, give its hydra.sweep.dir and resume=auto.")
    choices = stored.pop("choices", {})
    kept = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key == "schedule":
            kept.append(f"schedule.name={value}")
        elif key in GROUPS and value != str(choices.get(key)):
            raise InputError(
                f"{argument} differs from the run's {key}={choices.get(key)}. "
                "Leave it out to resume, or start a new run."
            )
        if key in ("--config-name", "-cn"):
            raise InputError(f"A resumed run has its own config. Leave out {key}.")
        if key == "hydra.run.dir" and Path(value).expanduser().resolve() != run.path.resolve():
            raise InputError(f"A resumed run goes on in its own folder. Leave out {argument}.")
        if key not in (*GROUPS, "hydra.run.dir", "resume"):
            kept.append(argument)
    folder_text = literal(str(run.path))
    hydra = {"run": {"dir": folder_text}, "output_subdir": None, "job": {"chdir": False}}
    quiet = [{f"override hydra/{name}_logging": "none"} for name in ("job", "hydra")]
    primary = {"defaults": ["schema", "_self_", *quiet], "resume": folder_text, "hydra": hydra}
    ConfigStore.instance().store(RESUMED, literal(stored) | primary)
    return [f"--config-name={RESUMED}", *kept]


def changes_on_resume(stored: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """Each changed setting in words. Refuses those that cannot change."""
    before, changes = dict(flatten(stored)), []
    for key, value in flatten(config):
        was = before.get(key)
        if value != was and (key in before or key.startswith("model.")):
            kernel = key.startswith("recipe.") and key.endswith(KERNEL_CHOICE)
            if not (kernel or key.startswith(MAY_CHANGE_ON_RESUME)):
                raise InputError(
                    f"{key} cannot change on resume: it was {was}, and is now {value}. "
                    "Leave it as it was, or start a new run."
                )
            changes.append(f"{key} was {was} and is now {value}.")
    return changes
