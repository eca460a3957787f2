"""Run this command again in a new process: after a lost CUDA context, or to be rid of a leak.

The new process takes the place of this one. A child would not do: its parent would go on holding
its memory.
"""

import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from harness.errors import NeedsNewProcess

FOLDER = "HARNESS_RESTARTED"  # The variable that tells the new process which run it continues.
IS_THE_FIRST = "HARNESS_RESTARTED_FIRST"  # Whether that was the first run of its process.

_begun: list[Path] = []  # The folders of this process's runs.


def restart(lost: NeedsNewProcess) -> NoReturn:
    environment = os.environ | {FOLDER: str(lost.folder), IS_THE_FIRST: "1" * (len(_begun) == 1)}
    print(f"Resuming {lost.folder} in a new process.", file=sys.stderr, flush=True)
    sys.stdout.flush()
    for worker in multiprocessing.active_children():
        worker.kill()
    for descriptor in Path("/dev/fd").glob("*"):  # Native libraries leave theirs inheritable.
        with suppress(OSError):
            os.set_inheritable(int(descriptor.name), int(descriptor.name) <= 2)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def is_a_script() -> bool:
    """Whether an error that nobody catches ends this program. At a prompt it does not."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect or sys.argv[0] in ("", "-")
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not (is_interactive or multiprocessing.parent_process())


def restart_if_uncaught(lost: NeedsNewProcess) -> None:
    """For a user's script. One that catches the error, or a session at a prompt, is left alone."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Do not restart again if the restarted script never resumed its run: it would start from
        # scratch and fail in an endless loop.
        if error is lost and is_a_script() and not restarted_run():
            restart(lost)
        show(kind, error, trace)

    sys.excepthook = hook


def restarted_run() -> str | None:
    """The folder of the run that this process was started to continue, until it does."""
    return os.environ.get(FOLDER)


def folder_to_continue() -> str | None:
    """The folder to resume after a restart, if the restarted run was the script's first.

    A script may name its folder after the current time, and would then not find it again by itself.
    """
    return restarted_run() if os.environ.get(IS_THE_FIRST) and not _begun else None


def continues_a_launch(folder: Path) -> bool:
    """Whether we or torchrun have started this attempt, and no person has."""
    _begun.append(folder)
    if is_ours := restarted_run() == str(folder):
        del os.environ[FOLDER]
    return is_ours or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
