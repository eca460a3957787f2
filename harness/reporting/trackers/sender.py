"""A tracker's own process. It reads events from standard input, up to an empty line."""

import json
import queue
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.errors import describe
from harness.process.secrets import hider
from harness.reporting.trackers.services import SERVICES, Service
from harness.state import files
from harness.state.run_folder import FORMAT

SEND_EVERY_S = 2.0
RETRY_AFTER_S = 30.0


class Sender:
    """Events wait here while the service is down, so that it gets them all once it is back."""

    def __init__(self, name: str, note: Path) -> None:
        self.name = name
        self.note = note
        self.entry: dict[str, Any] = {}
        with suppress(OSError, files.Damaged):
            self.entry = files.read_json(note)
        self.service: Service | None = None
        self.waiting: list[tuple[str, dict[str, Any]]] = []
        self.incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.has_ended = threading.Event()

    def read(self) -> None:
        """In a thread, so that the run never finds the pipe full."""
        for line in sys.stdin.buffer:
            if not line.endswith(b"]\n"):  # The empty line, or one that a kill has torn.
                break
            self.incoming.put(line)
        self.has_ended.set()

    def run(self) -> bool:
        """Returns whether everything was sent."""
        self._remember(error=None)
        while True:
            is_last = self.has_ended.is_set()
            while not self.incoming.empty():
                self.waiting.append(json.loads(self.incoming.get()))
            began = time.monotonic()
            is_sent = self._try_to_send(is_last)
            # If a slow attempt has failed and the run has ended meanwhile, do not try again: the
            # run is waiting for this process to exit.
            has_lasted = time.monotonic() - began > RETRY_AFTER_S / 2 and self.has_ended.is_set()
            if is_last or (has_lasted and not is_sent):
                return is_sent
            self.has_ended.wait(SEND_EVERY_S if is_sent else RETRY_AFTER_S)

    def _try_to_send(self, is_last: bool) -> bool:
        try:
            if self.waiting and not self.service:
                self.service = SERVICES[self.name](self.note.parents[1], self.entry.get("id"))
                self._remember(id=self.service.id)
            if self.service:
                self.service.send(self.waiting)
                self.waiting = []
                if is_last:
                    self.service.close()
        except Exception as error:
            traceback.print_exc()
            self._remember(error=hider()(describe(error)))
            return False
        if self.entry["error"]:
            self._remember(error=None)
        return True

    def _remember(self, **facts: Any) -> None:
        self.entry |= facts | {"format": FORMAT}
        with suppress(OSError):
            files.write_text(self.note, files.to_json(self.entry))


def main() -> None:
    sender = Sender(sys.argv[1], Path(sys.argv[2]))
    threading.Thread(target=sender.read).start()
    sys.exit(0 if sender.run() else 1)
