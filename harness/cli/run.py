"""`harness run`: a script that nobody has changed, under the harness."""

import tempfile
from datetime import datetime
from pathlib import Path

from harness.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError, TrainingFailed
from harness.loops.scripts import entry
from harness.loops.scripts.launching import Importer, hide_our_frames, run_as_main
from harness.loops.scripts.session import Session, tell
from harness.loops.scripts.trainers import patches_for
from harness.loops.stored_step import StoredStep
from harness.process.output import say_error


def run(
    command: list[str],
    is_a_module: bool,
    run_dir: Path | None,
    watch: bool,
    replay: Path | None,
    debug: bool,
) -> int:
    """An exception of the script's own passes through, and ends the process as it would have."""
    try:
        session = _start(command, run_dir, watch, replay, debug)
        importer = Importer(session.sites, {"torch": session.meet_torch} | patches_for(session))
        importer.install()
        try:
            run_as_main(importer, command[0], is_a_module, command[1:])
        except BaseException as error:
            session.end_with(error)
            raise
        session.close()
    except InputError as error:
        say_error(error)
        return EXIT_BAD_INPUT
    except TrainingFailed:  # The verdict has been printed.
        return EXIT_FAILED
    except BaseException:
        hide_our_frames()
        raise
    if replay:
        say_error(f"The script has ended without coming to the step of {replay}.")
        return EXIT_BAD_INPUT
    if not (session.records or (session.watch and session.watch.updates)):
        tell("the script took no step in its own process. Start several processes with torchrun.")
    return 0


def _start(
    command: list[str], run_dir: Path | None, watch: bool, replay: Path | None, debug: bool
) -> Session:
    if not command:
        raise InputError("Name the script, as in: harness run train.py --lr 0.1")
    if (debug and not replay) or (replay and (watch or run_dir)):
        raise InputError("--debug needs --replay, which takes neither --watch nor --run-dir.")
    if replay:
        scratch = tempfile.TemporaryDirectory()
        StoredStep.requested = StoredStep(replay, debug, scratch)
        run_dir = Path(scratch.name, "run")
    name = Path(command[0]).name.removesuffix(".py")
    default = Path("runs", name, f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}")
    entry.session = Session(run_dir or default, watch)
    return entry.session
