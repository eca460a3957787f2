"""What a run hands to people who were not there: its record, its page, and its trackers."""

import time
from dataclasses import asdict
from typing import Any

from harness.config import Settings
from harness.process.secrets import without_secrets
from harness.reporting.page.run_page import write_run_page
from harness.reporting.record import Attempt, write_record
from harness.reporting.summary import Summary
from harness.reporting.trackers.feed import Feed
from harness.state.run_folder import RunFolder
from harness.state.schemas import Incident
from harness.tasks.metric_names import headline_metrics

# How often the page is rewritten during a run. If a kill also ends the watchdog, nothing writes a
# final page, and the latest of these remains.
PAGE_EVERY_S = 600
ASK_EVERY_S = 15  # Whether a tracker has a problem.
OF_AN_INCIDENT = "step", "cause", "kind"
# The fields of a summary that can name no sample.
OF_A_SUMMARY = "status", "steps", "extra_steps", "lr_scale", "lr", "incidents", "quarantined"


class Handover:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder = folder
        self.shows_samples = settings.heal.report_samples
        self.feeds = [Feed(name) for name in dict.fromkeys(settings.trackers)]
        self.attempt: Attempt = {}
        self._paged_at = self._asked_at = time.monotonic()

    def write_record(self) -> None:
        write_record(self.folder, self.attempt)

    def write_page(self) -> None:
        self._paged_at = time.monotonic()
        write_run_page(self.folder.path)

    def page_is_due(self) -> bool:
        return time.monotonic() - self._paged_at >= PAGE_EVERY_S

    def start_trackers(self, config: dict[str, Any], incidents: list[Incident]) -> None:
        for feed in self.feeds:
            feed.start(self.folder)
        earlier = list(map(self._of_an_incident, incidents)) if self.feeds else []
        self._send("start", {"config": config, "attempt": self.attempt, "incidents": earlier})

    def values(self, split: str, step: int, tick: int, values: dict[str, float]) -> None:
        # Per-class metrics are dropped, because their names would reveal the labels.
        if split == "valid" and not self.shows_samples:
            values = headline_metrics(values)
        named = {f"{split}/{name}": value for name, value in values.items()}
        self._send("values", {"tick": tick, "values": named | {"step": step}})

    def incident(self, incident: Incident, total: int, count: int, tick: int) -> None:
        """`count` is that of its cause."""
        counts = {"incidents/all": total, f"incidents/{incident['cause']}": count}
        self._send("incident", self._of_an_incident(incident))
        self._send("values", {"tick": tick, "values": counts})

    def end(self, summary: Summary) -> None:
        whole = asdict(summary)
        kept = whole if self.shows_samples else {key: whole[key] for key in OF_A_SUMMARY}
        kept["metrics"] = headline_metrics(summary.metrics)
        self._send("end", {"summary": kept, "report": str(self.folder.report)})

    def trouble(self) -> dict[str, str]:
        """By tracker: why it is behind. This looks only now and then."""
        if time.monotonic() - self._asked_at < ASK_EVERY_S:
            return {}
        self._asked_at = time.monotonic()
        return {feed.name: why for feed in self.feeds if (why := feed.trouble())}

    def close_trackers(self) -> list[str]:
        """Returns a warning for each that has not got everything."""
        problems = {feed.name: feed.close() for feed in self.feeds}
        return [f"{name} lacks some of this run: {why}" for name, why in problems.items() if why]

    def _of_an_incident(self, incident: Any) -> dict[str, Any]:
        return {key: incident[key] for key in (*OF_AN_INCIDENT, *["message"] * self.shows_samples)}

    def _send(self, event: str, record: dict[str, Any]) -> None:
        for feed in self.feeds:
            feed.send(event, record if event == "values" else without_secrets(record))
