"""Before a run is built: join its processes, and find out whether it continues an earlier one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from harness.config import Settings
from harness.numerics.precision import choose_device
from harness.storage.run_folder import RunFolder
from harness.team import Team


class Opening(NamedTuple):
    team: Team
    folder: RunFolder
    before: dict[str, Any] | None  # The config of the run that is continued.
    resume: bool | str  # As `Run.train` takes it.


def open_run(settings: Settings, folder_for: Callable[[], RunFolder], resume: object) -> Opening:
    """This also settles `settings.processes`. It writes nothing."""
    team = Team.join(choose_device(settings.trainer.device), settings.trainer.rank_timeout_s)
    folder = team.from_leader(folder_for)  # Each process would make up a timestamp of its own.
    before = team.from_leader(lambda: folder.config_to_resume(resume))
    settings.processes = settings.processes or (before or {}).get("processes") or team.size
    return Opening(team, folder, before, bool(before) and ("auto" if resume == "auto" else True))
