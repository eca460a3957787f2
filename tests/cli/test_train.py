import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness.cli import main
from tests.helpers import ROOT, TINY_SPEECH, TINY_VISION, log_of, own_recipe, summary_of, train

VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=16"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optim.lrr=1"], "no setting optim.lrr. Did you mean optim.lr?"),
        (["+optim.lrr=1"], "lrr"),
        (["+recipe.colour=red"], "no setting recipe.colour"),
        (["+model.colour=red"], "unexpected keyword argument 'colour'"),
        (["optim.lr=-1"], "optim.lr=-1.0 is not valid"),
        (["optim.lr=nan"], "optim.lr=nan is not valid"),
        (["optim.lr=fast"], "optim.lr"),
        (["optim.lr"], "optim.lr"),
        (["recipe=speech"], "ctc_speech"),
        (["recipe=vision", "model=conformer"], "does not fit this recipe"),
        (["recipe=vision", "model=torchvision", "model.name=resnet19"], "resnet18"),
        (["data.train=missing.jsonl"], "missing.jsonl: No such file"),
        (["data.train=empty.jsonl"], "empty.jsonl is empty"),
        (["recipe=vision", "data.train=missing"], "missing does not exist"),
        (["data.train=~/no fotós (1)"], "/no fotós (1): No such file"),
        (["data.train=."], "use recipe=vision"),
        (["model.stride=6", "recipe.features.hop_ms=40"], "Lower model.stride"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(overrides, message, capsys):
    Path("empty.jsonl").write_text("\n")
    train(*overrides, code=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("run").exists()


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("override", "message"),
    [("recipe.ctc_backend=cudnn", "not on a CUDA device"), ("trainer.best_metric=f1", "wer, cer")],
)
def test_a_setting_that_only_the_run_can_refute_gets_one_line_too(override, message, capsys):
    assert train(*TINY_SPEECH, "trainer.max_steps=1", override, code=2)["status"] == "failed"
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_used_folder_is_left_as_it_is(capsys):
    train(*VISION, "trainer.max_steps=3")
    before = contents("run")
    train("trainer.max_steps=3", code=2)
    assert "already holds a run" in capsys.readouterr().err
    for change in ("data.batch_size=4", "recipe=ctc_speech", "model.widths=[8,8]"):
        assert main(["train", "resume=run", change]) == 2
        assert change.split("=")[0] in capsys.readouterr().err
    assert main(["train", "resume=run", "trainer.max_steps=2"]) == 2
    assert contents("run") == before


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("how", "workers", "code"), [(signal.SIGTERM, 0, 75), (signal.SIGKILL, 2, -signal.SIGKILL)]
)
def test_a_real_process_is_stopped_and_resumed_from_its_folder_alone(how, workers, code):
    overrides = [*TINY_SPEECH, "trainer.max_steps=130", "trainer.checkpoint_every_steps=7"]
    overrides += ["trainer.validate_every_steps=20", "trainer.device=cpu"]
    command = [sys.executable, "-u", ROOT / "train.py", *overrides, f"data.workers={workers}"]
    with subprocess.Popen(
        [*command, "hydra.run.dir=stopped"], stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        next(line for line in process.stdout if b"validation" in line)
        os.killpg(process.pid, how)
        process.stdout.read()
    assert process.returncode == code
    assert not Path("stopped/checkpoints/step-00000130.pt").exists()
    assert main(["train", "resume=stopped"]) == 0
    assert summary_of("stopped")["weights_sha256"] == train(*overrides)["weights_sha256"]
    ticks = [row["tick"] for row in log_of("stopped", "metrics")]
    assert ticks == sorted(ticks)


@pytest.mark.further
def test_resume_takes_a_new_length_and_lr(capsys):
    overrides = [*VISION, "trainer.max_steps=10", "optim.lr=0.01"]
    changes = ["trainer.max_steps=20", "optim.lr=1e-4", "schedule=constant"]
    train(*overrides)
    assert main(["train", *overrides, "resume=run", *changes]) == 0
    assert "optim.lr was 0.01 and is now 0.0001." in capsys.readouterr().out
    last = log_of("run", "metrics")[-2]
    assert (last["step"], last["lr"]) == (20, 1e-4)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "harness", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "recipe=ctc_speech" in result.stdout
    assert "torch" not in result.stderr


def test_the_wheel_trains_our_recipes_and_a_users_own_in_their_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("site")
    for name in ("conf", "recipes"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise SystemExit('shadowed')")
    Path("conf/config.yaml").write_text("theirs: 1")
    script = (
        "import sys, harness.recipes, harness.cli; assert '/site/' in harness.recipes.__file__;"
        "print([harness.cli.main(command.split()) for command in sys.argv[1:]])"
    )
    own = " ".join(["train", *own_recipe()])
    commands = [
        "train trainer.max_steps=2 hydra.run.dir=ours",
        f"{own} drill=nan_sample callback=mine.track hydra.run.dir=healed",
        "evaluate healed",
        "evaluate healed --trust",
        f"{own} recipe.mode=hopeless hydra.run.dir=failed",
        "replay failed --trust",
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    out = subprocess.check_output(
        [sys.executable, "-c", script, *commands], env=environment, text=True
    )
    assert out.splitlines()[-1] == "[0, 0, 2, 0, 1, 0]"
    assert "Reproduced" in out
    assert summary_of("healed")["incidents"] == {"bad_sample": 1}
    row = log_of("healed", "metrics")[0]
    assert row["loss"] == pytest.approx(row["loss/error"] + row["loss/size"])
    events = {line.split()[0] for line in Path("tracked.txt").read_text().splitlines()}
    assert events == {"train", "valid", "incident", "end"}
