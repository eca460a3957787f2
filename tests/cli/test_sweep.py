import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cli import main
from tests.helpers import ROOT, own_recipe, summary_of, table_of, train


def sweep(*arguments):
    return main(["train", *arguments, "hydra.sweep.dir=sweep"])


def test_six_jobs_give_six_true_rows_and_a_second_pass_redoes_only_what_is_open(capsys):
    own = own_recipe()
    Path("my_conf/experiment").mkdir()
    jobs = {
        "leaks": "recipe: {mode: leak}",
        "fine": "seed: 1",
        "diverges": "optim: {name: sgd, lr: 100}\nclip: {mode: none}\nheal: {policy: keep_lr}",
        "dies": "recipe: {mode: die}",
        "healed": "optim: {name: sgd, lr: 100}\nclip: {mode: none}",
        "refused": "optim: {lr: -1}",
    }
    for name, text in jobs.items():
        Path(f"my_conf/experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")
    arguments = [*own, "-m", f"experiment={','.join(jobs)}"]
    assert sweep(*arguments) == 2
    rows = table_of("sweep/sweep.csv")
    assert [row["experiment"] for row in rows] == list(jobs)
    assert (
        " ".join(row["status"] for row in rows) == "completed completed failed failed healed failed"
    )
    assert "SIGKILL" in rows[3]["error"]
    assert float(rows[4]["lr"]) == 100 * float(rows[4]["lr_scale"]) < 10
    alone = train(*own, "experiment=fine")
    assert summary_of("sweep/1")["weights_sha256"] == alone["weights_sha256"]
    assert float(rows[1]["loss"]) == alone["metrics"]["loss"]

    capsys.readouterr()
    assert main(["report", "sweep"]) == 0
    assert capsys.readouterr().out.count("failed") == 3
    assert main(["report", "run"]) == 0
    assert "completed" in capsys.readouterr().out
    assert main(["report", "my_conf"]) == 2


@pytest.mark.further
def test_a_stopped_sweep_goes_on_where_it_was():
    arguments = [*own_recipe(), "-m", "seed=0,1", "trainer.max_steps=600", "resume=auto"]
    arguments.append("trainer.validate_every_steps=50")
    command = [sys.executable, ROOT / "train.py", *arguments, "hydra.sweep.dir=sweep"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        next(line for line in process.stdout if b"Job 1" in line)
        next(line for line in process.stdout if b"validation" in line)
        process.send_signal(signal.SIGTERM)
        process.stdout.read()
    assert process.returncode == 75
    assert [row["status"] for row in table_of("sweep/sweep.csv")] == ["completed", "interrupted"]
    written = Path("sweep/0/summary.json").stat().st_mtime_ns
    assert sweep(*[a.replace("0,1", "1,0") for a in arguments]) == 2
    assert sweep(*arguments) == 0
    assert [row["status"] for row in table_of("sweep/sweep.csv")] == ["completed"] * 2
    assert Path("sweep/0/summary.json").stat().st_mtime_ns == written


@pytest.mark.further
@pytest.mark.parametrize("receivers", ["the job", "all its processes"])
def test_submitits_warning_of_the_time_limit_saves_the_run_and_then_reaches_it(receivers):
    Path("job.py").write_text(
        "import signal, sys\n"
        "from harness.cli import main\n"
        "signal.signal(signal.SIGUSR2, lambda *_: sys.exit(42))  # As submitit's, which requeues.\n"
        "main(sys.argv[1:])\n"
    )
    arguments = [*own_recipe(), "-m", "trainer.max_steps=1000000", "hydra.sweep.dir=sweep"]
    command = [sys.executable, "job.py", "train", *arguments, "trainer.validate_every_steps=50"]
    options = {"env": os.environ | {"PYTHONUNBUFFERED": "1"}, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        next(line for line in process.stdout if b"validation" in line)
        (os.kill if receivers == "the job" else os.killpg)(process.pid, signal.SIGUSR2)
        process.stdout.read()
    summary = summary_of("sweep/0")
    assert (process.returncode, summary["status"]) == (42, "interrupted")
    assert Path(f"sweep/0/checkpoints/step-{summary['steps']:08d}.pt").exists()


@pytest.mark.further
def test_an_optuna_search_outlives_a_failed_trial():
    choices = "recipe.mode=choice(die,fine)", "hydra.sweeper.n_trials=4"
    assert sweep(*own_recipe(), "search=lr", *choices) == 1
    rows = table_of("sweep/sweep.csv")
    assert (len(rows), {row["status"] for row in rows}) == (4, {"completed", "failed"})
    best = min(float(row["loss"]) for row in rows if row["loss"])
    assert f"best_value: {best}" in Path("sweep/optimization_results.yaml").read_text()
    assert "policy: keep_lr" in Path("sweep/0/config.yaml").read_text()


@pytest.mark.further
@pytest.mark.parametrize(
    "launcher",
    [
        ["launcher=parallel"],
        # submitit makes a job's folder after it starts the job. A fork can get there first.
        pytest.param(["hydra/launcher=submitit_local"], marks=pytest.mark.new_interpreters),
    ],
    ids=["joblib", "submitit"],
)
def test_a_sweep_under_a_launcher(launcher):
    command = [sys.executable, ROOT / "train.py", *own_recipe(), "-m", *launcher]
    result = subprocess.run([*command, "optim.lr=-1,0.01", "hydra.sweep.dir=sweep"])
    assert result.returncode == 2
    assert [row["status"] for row in table_of("sweep/sweep.csv")] == ["failed", "completed"]


@pytest.mark.parametrize("choice", ["launcher=slurm", "search=lr_grid"])
def test_the_other_ready_configs_compose(choice, capsys):
    assert main(["train", choice, "--cfg", "all"]) == 0
    assert ("SlurmLauncher" if "slurm" in choice else "keep_lr") in capsys.readouterr().out


@pytest.mark.parametrize("way", ["-m", "search=lr_grid"])
def test_a_sweep_is_refused_under_torchrun(way, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert sweep(way) == 2
    assert "torchrun" in capsys.readouterr().err
