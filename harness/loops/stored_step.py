"""`harness run --replay`: put a post-mortem's state and batch into the step of a running script.

The command makes one before the script starts, so this module imports torch only when it is used.
"""

import multiprocessing
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, ClassVar, NoReturn

from harness.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError
from harness.postmortem.manifest import read_manifest
from harness.process.output import say, say_error
from harness.state import schemas

if TYPE_CHECKING:
    from harness.loops.driver import Driver


class StoredStep:
    requested: "ClassVar[StoredStep | None]" = None  # The next step of any loop gives way to it.

    def __init__(self, run_dir: Path, debug: bool, scratch: TemporaryDirectory[str]) -> None:
        """`scratch` takes the run folders that the script's steps would have had."""
        self.folder, manifest = read_manifest(run_dir.absolute())
        if manifest["entry"] in ("train", "fit"):
            raise InputError(f"{run_dir} is from harness.{manifest['entry']}. See its report.md.")
        self.place = manifest.get("place") or schemas.Place(step="", after=[0])
        self.debug = debug
        self.scratch = scratch

    def has_come(self, place: schemas.Place | None) -> bool:
        """An earlier loop may have another loss or other data, so it must not take the step."""
        own = self.place
        return place is not None and place["step"] == own["step"] and place["after"] >= own["after"]

    def take_and_exit(self, driver: "Driver") -> NoReturn:
        """The script must not go on to save or to clean up, since its model is not its own now."""
        from harness.loops.replaying import replay_in

        code = EXIT_BAD_INPUT
        try:
            outcome = replay_in(driver, self.folder, self.debug)
            say(outcome.text)
            code = EXIT_FAILED if outcome.has_the_fault else 0
        except InputError as error:
            say_error(error)
        driver.run.checkpointer.store.wait()
        self.scratch.cleanup()
        for worker in multiprocessing.active_children():
            worker.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
