"""What the page says, however the run ends and whatever its folder holds."""

import html
import json
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import datasets, transforms

import harness
from harness.cli import main
from harness.reporting.page import charts
from harness.reporting.page.course import Course
from harness.reporting.page.stored import StoredRun
from harness.state import files
from harness.tasks.answers import confusions
from tests import helpers
from tests.helpers import TINY_VISION, Blobs, fit, log_of, on_calls, train
from tests.released.scenarios import V1


def page_of(run):
    return Path(getattr(run, "run_dir", run), "report.html").read_text("utf-8")


def text_of(run):
    body = re.sub(r"(?s)<(style|script)>.*?</\1>|<[^>]*>", "", page_of(run))
    return " ".join(html.unescape(body).split())


def test_a_run_with_a_warning_is_not_called_usable():
    run = fit(lr=1e-9)
    assert run.warnings[0] in text_of(run)
    assert "can be used" not in text_of(run)
    assert "before you use the model" in text_of(run)


def test_a_model_that_only_guesses_is_not_called_usable():
    assert train(*helpers.TINY_SPEECH, "trainer.max_steps=1")["metrics"]["wer"] >= 1
    assert "its model has learned little" in text_of("run")


@pytest.mark.parametrize(
    ("indent", "words"), [("    ", "Mend that error"), ("", "Check that it has saved the model")]
)
def test_an_error_of_the_users_script_is_on_the_page(indent, words):
    Path("mine.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for epoch in range(2):\n"
        "    for x in torch.randn(30, 4, 2):\n"
        "        optimizer.zero_grad()\n"
        "        model(x).square().mean().backward()\n"
        "        optimizer.step()\n"
        f"{indent}raise OSError('the `disk` is full')\n"
    )
    command = [sys.executable, "-m", "harness", "run", "--run-dir", "run", "mine.py"]
    assert subprocess.run(command).returncode == 1
    assert "Your program raised OSError: the `disk` is full" in text_of("run")
    assert words in text_of("run")


def test_a_lowered_rate_is_the_thing_to_change():
    run = fit(lr=30, max_steps=200)
    assert f"Start at the learning rate that worked: lr={run.lr:.3g}" in text_of(run)


def test_an_interrupted_run_says_how_to_go_on_and_its_resume_replaces_the_page():
    fit(max_time="0.000001", run_dir="run")
    assert f"resume={str(Path('run').absolute())!r}" in text_of("run")
    fit(resume="run")
    assert "The run was healthy" in text_of("run")


def test_a_killed_run_gets_its_page_from_the_watchdog():
    def die(model, batch):
        os.kill(os.getpid(), signal.SIGKILL)

    assert helpers.in_a_process(fit, on_calls({75}, die), run_dir="run") == -signal.SIGKILL
    deadline = time.monotonic() + helpers.HANG_S / 10
    while "up to step 70" not in text_of("run") and time.monotonic() < deadline:
        time.sleep(0.1)
    assert "The run was killed" in text_of("run")
    assert "up to step 70" in text_of("run")


def test_the_steps_that_a_rollback_undid_are_apart_from_those_that_count():
    run = fit(on_calls({85}, helpers.nan_weight), valid=Blobs(seed=1), validate_every_steps=120)
    (incident,) = log_of(run, "incidents")
    course = Course(StoredRun(Path(run.run_dir)))
    discarded, kept = course._training("loss")
    assert [step for step, _ in kept.points] == list(range(10, 121, 10))
    first, *_, last = (step for step, _ in discarded.points)
    assert (first, last) == (incident["evidence"]["rolled_back_to"], incident["step"])
    assert course.validations[120] == run.metrics


@given(st.lists(st.floats(), min_size=1, max_size=8))
def test_any_numbers_can_be_drawn(values):
    lines = [charts.Line(list(enumerate(values))), charts.Line([(0, 1e300)], "discarded")]
    assert "NaN" not in charts.curves(lines, [], len(values), charts.number)
    if scores := list(filter(math.isfinite, values)):
        pairs = list(zip(scores[::-1], scores, strict=True))
        assert charts.scatter(pairs, scores[0], charts.number).count("<circle") > len(scores)


def test_a_long_curve_keeps_its_one_spike():
    points = [(step, 1.0 + 4 * (step == 54_321)) for step in range(100_000)]
    svg = charts.curves([charts.Line(points)], [], 100_000, charts.number)
    assert len(svg) < 20_000
    assert ">5</text>" in svg


def test_the_page_stays_small_and_says_what_it_lacks():
    run = fit(data=Blobs(spoil={7: helpers.nan_input}), run_dir="run")
    (incident,) = log_of(run, "incidents")
    long = "<" * 5000
    incident["evidence"]["tried"] = [long] * 40
    causes = [incident | {"cause": f"cause {n % 3}", "message": f": {long}"} for n in range(150)]
    files.write_jsonl(Path("run/incidents.jsonl"), causes)
    rows = ({"id": f"{'x' * 100}{n}", "reason": f"line {n} is torn"} for n in range(30_000))
    files.write_jsonl(Path("run/quarantine.jsonl"), rows)
    assert main(["report", "run"]) == 0
    assert Path("run/report.html").stat().st_size < 10e6
    assert "without 30,000 samples" in text_of("run")
    for name in "incidents.jsonl", "quarantine.jsonl":
        assert f"more are not shown here. See {name}" in text_of("run")


def photos_with_names_to_keep():
    helpers.class_folders("photos", 20)
    Path("photos/red").rename("photos/PRIVATE-CLASS")
    Path("photos/blue/PRIVATE-FILE.JPG").write_text("no image")
    return "recipe=vision", *TINY_VISION, "data.train=photos", "data.valid=photos"


@pytest.mark.parametrize("more", [[], ["heal.enabled=false"]], ids=["healed", "failed"])
def test_a_private_run_names_no_sample_and_no_class_also_when_its_page_is_written_anew(more):
    options = *photos_with_names_to_keep(), "trainer.max_steps=20", *more
    train(*options, "heal.report_samples=false", code=len(more))
    assert main(["report", "run"]) == 0
    assert not re.search(r"PRIVATE|\.JPG|data:image", page_of("run"))
    assert not Path("run/previews.json").exists()
    train(*options, folder="open", code=len(more))
    assert "PRIVATE-FILE" in page_of("open")
    assert main(["report", "open", "--no-samples"]) == 0
    assert not re.search(r"PRIVATE|\.JPG|data:image", page_of("open"))


@pytest.mark.parametrize("content", [b"", b"\x00\xff{", b"[1]\n", b'{"format": 1, "step": "x"}\n'])
def test_any_file_may_be_damaged(content):
    data = Blobs(spoil={7: helpers.nan_input})
    fit(lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="none"), data, run_dir="run")
    for path in [each for each in Path("run").iterdir() if each.is_file()]:
        whole = path.read_bytes()
        path.write_bytes(content)
        assert main(["report", "run"]) == 0, path
        assert "What was run" in text_of("run")
        path.write_bytes(whole)


def test_a_stored_preview_cannot_bring_markup_or_an_address():
    fit(data=Blobs(spoil={7: helpers.nan_input}), run_dir="run")
    stored = json.loads(Path("run/previews.json").read_text())
    stored["train"]["7"]["media"] = 'data:image/png;base64,"><script>alert(1)</script>'
    Path("run/previews.json").write_text(json.dumps(stored))
    assert main(["report", "run"]) == 0
    assert "alert" not in page_of("run")


def test_the_first_release_gets_a_page_too():
    assert main(["report", str(shutil.copytree(V1 / "vision", "run"))]) == 0
    assert "did not judge which are errors" in text_of("run")


class Pictures:
    def __init__(self):
        self.x = torch.rand(64, 1, 6, 6, generator=torch.Generator().manual_seed(0))
        self.x[9, 0, 2, 2] = math.nan

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + random.random() + np.random.rand(), index % 4


def test_fit_shows_a_data_sets_images_with_their_labels_and_leaves_the_generators_alone():
    def after(**heal):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 4))
        run = fit(data=Pictures(), model=model, max_steps=8, heal=heal)
        return run, (random.random(), np.random.rand(), torch.rand(1).item())

    run, draws = after()
    assert "label 1 9" in text_of(run)
    assert "data:image/png" in page_of(run)
    assert draws == after(report_samples=False)[1]


def test_a_sample_that_was_excluded_is_not_loaded_for_its_picture():
    Path("exclude.csv").write_text("id\n7\n")
    data = Blobs(spoil={7: lambda x, y: os._exit(9)})
    assert helpers.in_a_process(fit, data=data, exclude="exclude.csv", run_dir="run") == 0
    assert "without 1 sample" in text_of("run")


def test_ones_own_loop_shows_the_files_of_what_it_left_out():
    helpers.class_folders("photos", 16)
    to_tensor = transforms.Compose([transforms.Resize((4, 4)), transforms.ToTensor()])

    def spoiling(image):
        return to_tensor(image) * (
            math.nan if image.size == (13, 12) and image.getpixel((0, 0))[0] > 99 else 1
        )

    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(datasets.ImageFolder("photos", spoiling), 8, True)
    with harness.Guard(model, optimizer, helpers.loss_fn, loader, run_dir="run") as guard:
        list(guard)
    assert "red/3.JPG" in text_of("run")
    assert "data:image/png" in page_of("run")
    assert "exclude.csv</code>" not in page_of("run")


def test_a_summary_displays_itself_in_a_notebook_also_without_its_folder():
    run = fit(valid=Blobs(seed=1), run_dir="run")
    shown = run._repr_html_()
    assert "The run was healthy" in shown
    assert "<svg" in shown
    Path("run").rename("elsewhere")
    assert f"loss {run.metrics['loss']:.4g}" in run._repr_html_()


def test_the_confusions_of_words_and_of_several_labels():
    assert [*confusions("a b c d", "x b d e", True)] in (
        [("a", "x"), ("c", ""), ("", "e")],
        [("a", "x"), ("c", "d"), ("d", "e")],
    )
    assert [*confusions("ice cream", "cake", False)] == [("ice cream", "cake")]
    assert [*confusions("a; b", "b; a", False)] == []
    assert [*confusions("a; b", "b; c; d", False)] == [("a", ""), ("", "c"), ("", "d")]


def test_writing_a_page_needs_no_torch():
    fit(run_dir="run")
    code = (
        "import sys, harness.cli as c; c.main(['report', 'run']); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
