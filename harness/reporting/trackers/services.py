"""What each tracker's library is told. Its own variables choose the server and the project."""

import math
import os
import re
import time
from abc import ABC, abstractmethod
from itertools import islice
from pathlib import Path
from typing import Any

from harness.config import flatten

PROJECT = "harness"
CONNECT_S = 20
MLFLOW_STATUS = {"failed": "FAILED", "interrupted": "KILLED"}
MLFLOW_LONGEST_VALUE = 6000

Record = dict[str, Any]


class Service(ABC):
    id: str  # Of the run's entry.

    def __init__(self, folder: Path, earlier_id: str | None) -> None:
        self.status = "interrupted"  # Until the run says otherwise.
        self.incidents: list[Record] = []

    def send(self, events: list[tuple[str, Record]]) -> None:
        """It may get the same events again after a failure."""
        curves: list[tuple[int, dict[str, float]]] = []
        for event, record in events:
            if event == "start":
                self.incidents = list(record["incidents"])
                self.describe(record["config"], record["attempt"])
            elif event == "incident" and record not in self.incidents[-len(events) :]:
                self.incidents.append(record)
            elif event == "values":
                curves.append((record["tick"], record["values"]))
        self.plot(curves)
        for record in (record for event, record in events if event == "end"):
            self.status = record["summary"]["status"]
            self.conclude(record["summary"], Path(record["report"]))

    @abstractmethod
    def describe(self, config: Record, attempt: Record) -> None: ...

    @abstractmethod
    def plot(self, curves: list[tuple[int, dict[str, float]]]) -> None:
        """Values by tick. Where a number was not finite, they have None."""

    @abstractmethod
    def conclude(self, summary: Record, report: Path) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class WeightsAndBiases(Service):
    def __init__(self, folder: Path, earlier_id: str | None) -> None:
        import wandb

        super().__init__(folder, earlier_id)
        self.wandb = wandb
        # Left alone, it would describe this process, and not the run.
        quiet = {"console": "off", "disable_git": True, "x_disable_meta": True}
        options: Any = {"init_timeout": CONNECT_S, **quiet}
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", _name_of(folder)),
            dir=os.environ.get("WANDB_DIR", folder / "trackers"),
            id=earlier_id,
            resume="allow",
            settings=wandb.Settings(**options),
        )
        self.id = self.run.id
        self.run.define_metric("*", step_metric="tick")

    def describe(self, config: Record, attempt: Record) -> None:
        self.run.config.update(config | {"record": attempt}, allow_val_change=True)

    def plot(self, curves: list[tuple[int, dict[str, float]]]) -> None:
        for tick, values in curves:
            self.run.log({"tick": tick} | _with_nans(values))

    def conclude(self, summary: Record, report: Path) -> None:
        self.run.summary.update(summary)
        if self.incidents:
            columns: Any = list(self.incidents[0])
            rows = [list(each.values()) for each in self.incidents[: self.wandb.Table.MAX_ROWS]]
            self.run.log({"incident_table": self.wandb.Table(columns, rows)})
        if report.exists():
            self.run.log({"report": self.wandb.Html(report.read_text("utf-8"), inject=False)})

    def close(self) -> None:
        self.run.finish(int(self.status not in ("completed", "healed")))


class Mlflow(Service):
    def __init__(self, folder: Path, earlier_id: str | None) -> None:
        # By default a request is repeated for four minutes. The sender does its own repeating.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(CONNECT_S))
        import mlflow

        super().__init__(folder, earlier_id)
        self.mlflow = mlflow
        self.client = mlflow.MlflowClient()
        self.id = self._reopened(earlier_id) or self._new(folder)

    def _reopened(self, earlier_id: str | None) -> str | None:
        try:
            if earlier_id and self.client.get_run(earlier_id).info.lifecycle_stage == "active":
                self.client.update_run(earlier_id, "RUNNING")
                return earlier_id
        except self.mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def _new(self, folder: Path) -> str:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            experiment = self.mlflow.set_experiment(name).experiment_id
        return self.client.create_run(experiment, run_name=_name_of(folder)).info.run_id

    def describe(self, config: Record, attempt: Record) -> None:
        """A parameter cannot change, so what a resume has changed becomes a tag."""
        entities, before = self.mlflow.entities, self.client.get_run(self.id).data.params
        values = {_legal(k): str(v)[:MLFLOW_LONGEST_VALUE] for k, v in flatten(config)}
        new = [entities.Param(k, v) for k, v in values.items() if k not in before]
        tags = [entities.RunTag(k, v) for k, v in values.items() if before.get(k, v) != v]
        self.client.log_batch(self.id, params=new, tags=tags)
        self.client.log_dict(self.id, attempt, "record.json")

    def plot(self, curves: list[tuple[int, dict[str, float]]]) -> None:
        now_ms, metric = round(1000 * time.time()), self.mlflow.entities.Metric
        points = (
            metric(_legal(name), value, now_ms, tick)
            for tick, values in curves
            for name, value in _with_nans(values).items()
        )
        while batch := list(islice(points, 1000)):
            self.client.log_batch(self.id, batch)

    def conclude(self, summary: Record, report: Path) -> None:
        self.client.set_tag(self.id, "status", summary["status"])
        self.client.log_dict(self.id, summary, "summary.json")
        self.client.log_dict(self.id, {"incidents": self.incidents}, "incidents.json")
        if report.exists():
            self.client.log_artifact(self.id, str(report))

    def close(self) -> None:
        self.client.set_terminated(self.id, MLFLOW_STATUS.get(self.status, "FINISHED"))


SERVICES: dict[str, type[Service]] = {"wandb": WeightsAndBiases, "mlflow": Mlflow}


def _name_of(folder: Path) -> str:
    """A sweep's job is named by its number alone."""
    return f"{folder.parent.name}/{folder.name}"


def _with_nans(values: dict[str, float]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in values.items()}


def _legal(name: str) -> str:
    """MLflow refuses other characters, and names that could be read as another path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)
