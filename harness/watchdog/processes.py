"""What Linux tells about a process. Elsewhere there is no /proc, and these find nothing."""

from contextlib import suppress
from pathlib import Path

STOPPED = frozenset("Tt")  # By Ctrl-Z or the like, or by a native debugger.
WAITS_FOR_A_DISK = "D"


def _status(pid: int | str) -> list[str]:
    """The fields after the command's name, which may itself hold spaces and brackets."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return ["", ""]


def state_of(pid: int) -> str:
    return _status(pid)[0]


def children_of(pid: int) -> list[int]:
    pids = (path.name for path in Path("/proc").glob("[0-9]*"))
    return [int(each) for each in pids if _status(each)[1] == str(pid)]
