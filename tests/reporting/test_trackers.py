"""With W&B's offline mode, and a local MLflow store."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.reporting.trackers import feed
from tests import helpers
from tests.helpers import Blobs, fit, log_of, summary_of

# MLflow is read in a process of its own, so that no other test meets its threads.
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([client.get_experiment_by_name("harness").experiment_id])
print(json.dumps([
    {
        "status": run.info.status,
        "params": run.data.params,
        "tags": run.data.tags,
        "metrics": run.data.metrics,
        "loss": {m.step: m.value for m in client.get_metric_history(run.info.run_id, "train/loss")},
        "files": [each.path for each in client.list_artifacts(run.info.run_id)],
    }
    for run in runs
]))
"""


@pytest.fixture(autouse=True)
def local_services(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(feed, "LAST_WAIT_S", helpers.HANG_S / 3)


def test_both_get_the_run_and_a_resume_continues_the_same_entries():
    data = Blobs(spoil={7: helpers.nan_input})
    options = {"data": data, "valid": Blobs(seed=1), "trackers": ["wandb", "mlflow"]}
    first = fit(max_steps=40, run_dir="run", **options)
    assert first.weights_sha256 == fit(data=data, max_steps=40).weights_sha256
    run = fit(max_steps=60, resume="run", **options)
    assert first.warnings == run.warnings == []

    (entry,) = json.loads(subprocess.check_output([sys.executable, "-c", READ_MLFLOW]))
    rows = (row for row in log_of(run, "metrics") if row["split"] == "train")
    assert entry["loss"] == {str(row["tick"]): row["loss"] for row in rows}
    assert (entry["status"], entry["metrics"]["incidents/bad_sample"]) == ("FINISHED", 1)
    assert entry["metrics"]["valid/loss"] == run.metrics["loss"]
    assert (entry["params"]["trainer.max_steps"], entry["tags"]["trainer.max_steps"]) == (
        "40",
        "60",
    )
    assert {"report.html", "incidents.json", "record.json"} <= set(entry["files"])

    folders = sorted(Path("run/trackers/wandb").glob("offline-run-*"))
    entry_id = json.loads(Path("run/trackers/wandb.json").read_text())["id"]
    assert [folder.name.rpartition("-")[2] for folder in folders] == [entry_id] * 2
    stream = next(folders[1].glob("*.wandb")).read_bytes()
    assert all(word in stream for word in (b"train/loss", b"max_steps", b"incident_table"))
    (page,) = folders[1].rglob("*.html")
    assert page.read_bytes() == Path("run/report.html").read_bytes()


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_tracker_that_is_down_costs_a_warning(monkeypatch, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
            monkeypatch.setattr(feed, "LAST_WAIT_S", 3)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        run = fit(trackers=["mlflow"], run_dir="run")
    (warning,) = run.warnings
    assert warning.startswith("mlflow lacks some of this run")
    assert (summary_of("run")["status"], summary_of("run")["warnings"]) == ("completed", [warning])


@pytest.mark.further
def test_a_private_run_sends_no_name_and_a_failed_one_is_marked():
    helpers.class_folders("photos", 20)
    Path("photos/blue/PRIVATE-FILE.JPG").write_text("no image")
    options = "recipe=vision", *helpers.TINY_VISION, "data.train=photos", "data.valid=photos"
    private = "trackers=[wandb,mlflow]", "heal.report_samples=false", "heal.enabled=false"
    helpers.train(*options, *private, code=1)
    (entry,) = json.loads(subprocess.check_output([sys.executable, "-c", READ_MLFLOW]))
    assert entry["status"] == "FAILED"
    sent = [*Path("run/trackers").rglob("*"), *Path("mlruns").rglob("*"), Path("mlflow.db")]
    assert not [path for path in sent if path.is_file() and b"PRIVATE" in path.read_bytes()]


def test_a_wrong_name_and_a_missing_extra_are_refused_before_the_run_begins(monkeypatch):
    with pytest.raises(harness.InputError, match="one of wandb, mlflow"):
        fit(trackers=["comet"], run_dir="run")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(harness.InputError, match=r"pip install 'healing-harness\[wandb\]'"):
        fit(trackers=["wandb"], run_dir="run")
    assert not Path("run").exists()
