"""The run's end of a tracker: it starts the sender, and passes on what is logged."""

import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.errors import missing_extra
from harness.process.helpers import command_for
from harness.state import files
from harness.state.run_folder import RunFolder

LAST_WAIT_S = 60.0


class Feed:
    def __init__(self, name: str) -> None:
        # W&B leaves a folder of its name in the working folder, which would pass for a package.
        if not ((spec := find_spec(name)) and spec.origin):
            raise missing_extra(name, name)
        self.name = name
        self._note = Path()  # Where the sender keeps the entry's id, and its last error.
        self._sender: subprocess.Popen[bytes] | None = None

    def start(self, folder: RunFolder) -> None:
        self._note = folder.trackers / f"{self.name}.json"
        folder.trackers.mkdir(exist_ok=True)
        with self._note.with_suffix(".log").open("ab") as log:
            self._sender = subprocess.Popen(
                command_for("harness.reporting.trackers.sender", self.name, self._note),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the run, which then has more to send.
            )

    def send(self, event: str, record: dict[str, Any]) -> None:
        if self._sender and self._sender.stdin:
            with suppress(OSError):  # `close` will say that the sender has ended.
                line = files.to_json([event, record]).encode(errors="backslashreplace")
                self._sender.stdin.write(line)

    def close(self) -> str | None:
        """Wait until all is sent. Returns what kept it from that."""
        sender, self._sender = self._sender, None
        if not sender:
            return None
        late = None
        try:
            sender.communicate(b"\n", LAST_WAIT_S)
        except subprocess.TimeoutExpired:
            late = f"it gave no answer within {LAST_WAIT_S:.0f} s"
        finally:
            sender.kill()
        if not sender.wait():
            return None
        return self.trouble() or late or f"see trackers/{self.name}.log."

    def trouble(self) -> str | None:
        """The sender's last error, unless it has got over that."""
        with suppress(OSError, files.Damaged):
            return files.read_json(self._note).get("error")
        return None
