import math
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.cli import main
from harness.postmortem import attachments
from harness.state.packing import pack, unpack
from harness.state.tensor_files import load_tensors, save_tensors
from tests import helpers
from tests.helpers import ROOT, Blobs, fit, make_model, on_calls, raising, strict_json, train

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Item:
    pair: Pair
    tags: dict


def failing(*arguments, **options):
    with pytest.raises(harness.TrainingFailed) as caught:
        fit(*arguments, heal=options.pop("heal", False), **options)
    folder = caught.value.postmortem
    return folder, strict_json((folder / "bundle.json").read_text())


def test_the_report_leads_with_the_verdict_and_the_bundle_holds_the_step(capsys):
    folder, bundle = failing(data=Blobs(spoil={9: helpers.nan_input}), quiet=False)
    verdict = (folder / "report.md").read_text().splitlines()[:5]
    assert verdict[0] == f"# Stopped at step {bundle['step']}: NaN loss"
    assert verdict[3] == "- Samples: 9"
    assert "Samples: 9\nLikely cause: This operation is innocent" in capsys.readouterr().out
    assert 9 in bundle["batch"][0]
    assert len(bundle["history"]) == bundle["step"]
    assert (bundle["config"]["seed"], bundle["versions"]["torch"]) == (
        0,
        torch.__version__.split("+")[0],
    )
    assert torch.load(folder / "state.pt")["optimizer"]["state"]
    assert "1 NaN" in (folder / "samples" / "9.txt").read_text()
    assert (folder / "lead-up.png").read_bytes().startswith(b"\x89PNG")


def test_replay_has_the_same_dropout_and_says_when_a_fix_works():
    seen = []

    def loss(model, batch):
        seen.append(model(batch[0]).sum())
        return seen[-1] * (math.nan if model[1].num_batches_tracked == 30 else 1)

    folder, _ = failing(loss)
    assert harness.replay(folder, make_model(), loss).reproduced
    assert len({value.item() for value in seen[29:]}) == 1
    fixed = harness.replay(folder, make_model(), helpers.loss_fn)
    assert not fixed.reproduced
    assert "Not reproduced" in str(fixed)


def test_replay_can_stop_in_a_debugger_at_the_operation(monkeypatch):
    stops = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals.copy())
    )

    def loss(model, batch):
        return (model(batch[0]) * 0).sqrt()

    harness.replay(failing(loss)[0], make_model(), loss, debug=True)
    assert [stop["operation"] for stop in stops] == ["sqrt"]


def test_any_batch_survives_the_bundle():
    batch = [Item(Pair(torch.ones(2), np.arange(3)), {1: ("a", None)}), np.float32(2)]
    save_tensors(Path("batch.pt"), {"batch": pack(batch)})
    item, number = unpack(load_tensors(Path("batch.pt"))["batch"])
    assert (item.pair.x.tolist(), item.pair.y.tolist()) == ([1, 1], [0, 1, 2])
    assert (item.tags, number) == ({1: ("a", None)}, 2)
    with pytest.raises(harness.InputError, match="Import that class"):
        unpack(["object", "antigravity:Thing", {}])


def test_a_failure_in_loading_names_the_sample():
    _, bundle = failing(data=Blobs(spoil={9: helpers.unreadable}))
    assert "image file is truncated" in bundle["traceback"]
    assert bundle["suspects"] == [9]


def test_a_failure_in_validation_leaves_one_too():
    _, bundle = failing(valid=Blobs(8), metrics_fn=raising(RuntimeError("no scorer")), heal=True)
    assert (bundle["step"], bundle["symptom"]) == (20, "RuntimeError: no scorer")


def test_after_a_device_assert_it_is_written_from_the_host():
    dead = raising(RuntimeError("CUDA error: device-side assert triggered"))
    calls = []
    loss = on_calls(range(70, 10**6), lambda m, b: calls.append(b) or dead(m, b))
    folder, bundle = failing(loss, heal=True)
    assert len(calls) == 1
    assert torch.load(folder / "state.pt")["step"] == 50
    assert "those of step 50" in bundle["missing"][0]
    assert (folder / "batch.pt").exists()


def test_a_failure_while_writing_hides_nothing(monkeypatch):
    monkeypatch.setattr(attachments, "plot_lead_up", lambda *_: 1 / 0)
    _, bundle = failing(on_calls({5}, helpers.nan_loss))
    assert bundle["missing"] == [
        "The plot could not be written: ZeroDivisionError: division by zero"
    ]
    monkeypatch.setattr(attachments, "layer_growth", lambda *_: 1 / 0)
    with pytest.raises(harness.TrainingFailed, match="NaN loss"):
        fit(helpers.nan_loss, heal=False)


def test_a_bundle_is_bounded():
    model = torch.nn.Sequential(torch.nn.Linear(8, 15000), torch.nn.Linear(15000, 4))
    options = {"model": model, "heal": {"enabled": False, "max_bundle_mb": 1}}
    folder, bundle = failing(on_calls({2}, helpers.nan_loss), **options)
    assert sum(path.stat().st_size for path in folder.glob("*.pt")) < 2**20
    assert bundle["missing"] == ["The optimizer's state did not fit into heal.max_bundle_mb=1."]


def test_the_users_text_stays_text():
    folder, _ = failing(raising(RuntimeError("<img src=x> [a](b) *c*")))
    assert r"\<img src=x> \[a\](b) \*c\*" in (folder / "report.md").read_text().splitlines()[0]


def replay_in_a_new_process(*arguments):
    command = [sys.executable, "-m", "harness", "replay", "run", *arguments]
    environment = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.further
@pytest.mark.new_interpreters
def test_our_own_recipe_replays_in_a_fresh_process():
    train(*helpers.TINY_SPEECH, "drill=nan_sample", "heal.enabled=false", code=1)
    assert list(Path("run/postmortem/samples").glob("*.opus"))
    result = replay_in_a_new_process()
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Reproduced: loss nan")


@pytest.mark.further
@pytest.mark.new_interpreters
def test_the_users_code_needs_trust_and_a_change_to_it_is_noticed(capsys):
    Path("their_model.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, num_classes, **unused):\n"
        "        super().__init__(3, num_classes)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.mean((2, 3))).log()\n"
    )
    train("recipe=vision", "model._target_=their_model.Net", "heal.enabled=false", code=1)
    del sys.modules["their_model"]
    assert main(["replay", "run"]) == 2
    assert "add --trust" in capsys.readouterr().err
    assert "their_model" not in sys.modules

    Path("their_model.py").write_text(Path("their_model.py").read_text() + "# edited\n")
    out = replay_in_a_new_process("--trust").stdout
    assert "the code of their_model has changed" in out
    assert "their_model.py:6" in out


def test_a_name_inside_our_recipes_is_not_trusted_for_that(capsys):
    train("recipe=vision", *helpers.TINY_VISION, "drill=nan_sample", "heal.enabled=false", code=1)
    file = Path("run/postmortem/bundle.json")
    file.write_text(file.read_text().replace("models.SmallResNet", "models.torch.load"))
    assert main(["replay", "run"]) == 2
    assert "add --trust" in capsys.readouterr().err
