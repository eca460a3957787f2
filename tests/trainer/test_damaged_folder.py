"""Only checkpoints are precious."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.cli import main
from harness.config import DataConfig
from harness.data.cache import DiskCache
from tests.helpers import TINY_SPEECH, clip, fit, log_of, summary_of, train, write_manifest


def stop(event, record):
    if event == "train" and record["step"] == 6 and "STOP" in os.environ:
        os.kill(os.getpid(), 15)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The run's options, its folder, and the weights with which it ends if it is not stopped."""
    home = tmp_path_factory.mktemp("stopped")
    with chdir(home):
        rows = [clip(f"{n}.wav", seconds=0.3 + n / 50) for n in range(12)]
    (home / "3.wav").write_text("not audio")
    write_manifest(home / "train.jsonl", rows)
    write_manifest(home / "valid.jsonl", rows[:2])
    options = [*TINY_SPEECH, f"data.train={home}", "data.batch_size=4", "data.cache_gb=0"]
    options += ["trainer.max_steps=8", "trainer.log_every_steps=2", "trainer.max_time=1h"]
    options += ["trainer.validate_every_steps=4", "trainer.checkpoint_every_steps=4"]
    options += ["heal.skip_checks=[all]", f"callback={__name__}.stop"]
    whole = train(*options, folder=home / "whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOP", "1")
        assert train(*options, folder=home / "run", code=75)["quarantined"] == 1
    return options, home / "run", whole["weights_sha256"]


def fresh_copy(stopped):
    shutil.rmtree("run", ignore_errors=True)
    return sorted(p for p in Path(shutil.copytree(stopped[1], "run")).rglob("*") if p.is_file())


@pytest.mark.further
@settings(max_examples=int(os.environ.get("DAMAGES", 40)))
@given(
    st.randoms(use_true_random=True),
    st.sampled_from(["delete", "truncate", "alter"]),
    st.booleans(),
)
def test_a_run_resumes_exactly_whatever_befalls_any_one_file(stopped, capfd, rng, damage, auto):
    file = rng.choice(fresh_copy(stopped))
    content = bytearray(file.read_bytes() or b"-")
    place = rng.randrange(len(content))
    content[place] ^= rng.choice([1, 2, 32, 128])
    file.write_bytes(content if damage == "alter" else content[:place])
    if damage == "delete":
        file.unlink()
    assert main(["report", "run"]) == 0
    resumed = train(*([*stopped[0], "resume=auto"] if auto else ["resume=run", "--trust"]))
    assert (resumed["weights_sha256"], resumed["quarantined"]) == (stopped[2], 1), file
    assert "Traceback" not in capfd.readouterr().err


def test_without_an_intact_checkpoint_there_is_one_clear_line(stopped, capsys):
    for file in fresh_copy(stopped):
        if file.suffix == ".pt":
            file.write_bytes(file.read_bytes()[:999])
    train("--trust", "resume=run", code=2)
    assert (
        capsys.readouterr().err
        == f"error: No checkpoint in {Path.cwd()}/run/checkpoints is intact.\n"
    )


@pytest.mark.parametrize("on_purpose", [False, True])
def test_an_edit_of_the_config_counts_only_without_its_checksum(stopped, on_purpose, caplog):
    fresh_copy(stopped)
    lines = Path("run/config.yaml").read_text().replace("max_steps: 8", "max_steps: 9").splitlines()
    Path("run/config.yaml").write_text("\n".join(lines[on_purpose:]))
    assert train("--trust", "resume=run")["steps"] == 8 + on_purpose
    assert ("damaged or edited" in caplog.text) != on_purpose


def test_altered_sizes_are_measured_anew(stopped):
    fresh_copy(stopped)
    content = bytearray(Path("run/sizes.npy").read_bytes())
    content[-12] ^= 64
    Path("run/sizes.npy").write_bytes(content)
    assert train("--trust", "resume=run")["weights_sha256"] == stopped[2]


@pytest.mark.parametrize("change", [lambda s: s.update(new=1), lambda s: s.pop("steps")])
def test_a_summary_with_a_key_more_or_less(stopped, change):
    shutil.copytree(stopped[1].with_name("whole"), "run")
    change(summary := summary_of("run"))
    Path("run/summary.json").write_text(json.dumps(summary))
    assert main(["report", "run"]) == 0
    assert train(*stopped[0], "resume=auto")["weights_sha256"] == stopped[2]


def test_a_bad_byte_in_the_metrics_costs_its_own_row_and_a_warning():
    fit(run_dir="run", max_steps=40)
    Path("run/metrics.jsonl").write_bytes(
        Path("run/metrics.jsonl").read_bytes().replace(b'"step": 20', b'"step\xff: 20')
    )
    run = fit(resume="run", max_steps=50)
    assert [row["step"] for row in log_of("run", "metrics")] == [10, 30, 40, 50]
    assert "metrics.jsonl had 1 damaged line(s), now dropped." in run.warnings


@pytest.mark.parametrize("byte", [0, ord("x"), 0xFF])
def test_any_bad_byte_in_the_caches_schema_is_a_miss(byte):
    def get(key):
        return DiskCache(DataConfig(cache_dir=".")).get(key, lambda: np.arange(key)).tolist()

    get(1), get(2)
    whole = Path("cache-1.sqlite").read_bytes()
    for place in [*range(16, 108, 3), *range(whole.index(b"tableentries") - 8, 4096, 2)]:
        Path("cache-1.sqlite").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        assert (get(1), get(2), get(3)) == ([0], [0, 1], [0, 1, 2]), place
