import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium.webdriver.support.ui import WebDriverWait
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.reporting.board import Board
from tests.helpers import TINY_SPEECH, TINY_VISION, fit, log_of, train

VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=16", "trainer.max_steps=55"]
# The text of a page whose parts hide in shadow roots.
ALL_TEXT = """
const text = node => node.nodeType == 3 ? node.data
    : ['STYLE', 'SCRIPT'].includes(node.nodeName) ? ''
    : [...(node.shadowRoot?.childNodes ?? []), ...node.childNodes].map(text).join(' ');
return text(document.body);
"""


@contextmanager
def serving(folder):
    command = [sys.executable, "-u", "-m", "tensorboard.main", "--logdir", folder]
    command += ["--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as server:
        try:
            line = next(line for line in server.stderr if b"http://127.0.0.1" in line)
            yield line[line.index(b"http://") :].split()[0].decode()
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # With its data server.


def test_speech_shows_transcripts_with_their_spectrogram_and_audio():
    train(*TINY_SPEECH, "trainer.max_steps=2")
    board = EventAccumulator("run/tensorboard").Reload()
    assert len(board.Tags()["audio"]) == len(board.Tags()["images"]) == 4
    assert b"heard" in board.Tensors("examples/1/text_summary")[0].tensor_proto.string_val[0]


def test_a_callback_that_fails_changes_nothing():
    run = fit(callback=lambda event, record: 1 / 0)
    assert run.weights_sha256 == fit().weights_sha256
    assert "ZeroDivisionError" in run.warnings[0]


def two_runs():
    train(*VISION, "drill=nan_weight", folder="runs/healed")
    train(
        *VISION,
        "drill=nan_weight",
        "heal.enabled=false",
        "optim.lr=0.5",
        folder="runs/failed",
        code=1,
    )


@pytest.mark.further
def test_the_hparams_table_has_a_row_for_a_failed_run_too():
    two_runs()
    query = {"experimentName": "", "allowedStatuses": [0, 1, 2, 3], "sliceSize": 9}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving("runs") as address:

        def both_rows(_):
            url, body = f"{address}data/plugin/hparams/session_groups", json.dumps(query).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "text/plain"})
            with direct.open(request, timeout=120) as answer:
                groups = json.load(answer).get("sessionGroups", [])
            return len(groups) == 2 and {group["hparams"]["status"]: group for group in groups}

        rows = WebDriverWait(None, 30, ignored_exceptions=[OSError]).until(both_rows)
    assert rows["failed"]["hparams"]["optim.lr"] == 0.5
    assert "final/accuracy" in {metric["name"]["tag"] for metric in rows["healed"]["metricValues"]}


@pytest.mark.further
def test_every_view_loads_in_a_browser(browser):
    two_runs()
    views = {
        "timeseries": "health",
        "custom_scalars": "Overview",
        "text": "incidents/0001",
        "images": "examples/confusion",
        "hparams": "healed",
    }
    with serving("runs") as address:
        for view, words in views.items():
            browser.get("about:blank")
            browser.get(f"{address}#{view}")
            shown = WebDriverWait(browser, 60)
            assert shown.until(lambda page, words=words: words in page.execute_script(ALL_TEXT))


def test_steps_before_a_backoff_are_logged_with_the_scale_that_they_had():
    rows = log_of(fit(lr=30, max_steps=200), "metrics")
    assert rows[0]["lr_scale"] == 1 > rows[-1]["lr_scale"]
    assert all(row["lr"] == pytest.approx(30 * row["lr_scale"]) for row in rows)


def test_the_files_of_quick_attempts_sort_in_the_order_of_writing():
    for tick in range(3):
        with (board := Board("loss")).running():
            board.open(Path("board"), tick)
    assert len({path.name.split(".")[3] for path in Path("board").iterdir()}) == 3
