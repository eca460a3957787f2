import os
from pathlib import Path

import pytest
import torch

from harness import InputError
from harness.state import files
from harness.state.checkpoints import CheckpointStore, load_checkpoint
from harness.state.run_folder import RunFolder


@pytest.fixture
def checkpoints(tmp_path):
    store = CheckpointStore(tmp_path / "checkpoints", keep=2)
    for step in range(0, 50, 10):
        store.save(step, {"step": step, "weights": torch.arange(5000.0)})
    store.wait()
    return store


def test_rotation_keeps_the_start_and_drops_abandoned_steps(checkpoints):
    assert checkpoints.steps() == [0, 30, 40]
    checkpoints.save(35, {})
    assert checkpoints.steps() == [0, 30, 35]


def test_a_rollback_never_returns_to_a_state_that_an_earlier_one_abandoned(checkpoints):
    checkpoints.abandon_after(30)
    assert checkpoints.newest(up_to=45)["step"] == 30
    checkpoints.save(60, {})
    assert checkpoints.steps() == [0, 30, 60]
    assert not checkpoints.path(40).exists()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-200], lambda b: b"", lambda b: b[:9000] + bytes([b[9000] ^ 1]) + b[9001:]],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(checkpoints, damage, caplog):
    path = checkpoints.path(40)
    path.write_bytes(damage(path.read_bytes()))
    assert checkpoints.newest()["step"] == 30
    assert f"{path} is damaged" in caplog.text


def test_a_failed_write_leaves_the_old_file(checkpoints, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    checkpoints.save(40, {"step": "new"})
    checkpoints.save(50, {"step": "new"})
    assert checkpoints.newest()["step"] == 40
    assert "No space left" in checkpoints.unsaved
    assert len(list(checkpoints.folder.iterdir())) == 3


def test_loading_runs_no_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"format": 1, "state": Trap()}, "trap.pt")
    with pytest.raises(InputError, match="more than plain data"):
        load_checkpoint(Path("trap.pt"))
    assert not Path("sprung").exists()


def test_a_newer_format_asks_for_an_upgrade():
    torch.save({"format": 99}, "new.pt")
    with pytest.raises(InputError, match="format 99"):
        load_checkpoint(Path("new.pt"))


def test_json_is_strict():
    assert files.to_json({"a": [float("nan"), -float("inf"), 1.5]}) == '{"a": [null, null, 1.5]}\n'


def test_text_stays_text_in_a_spreadsheet():
    files.write_csv(Path("t.csv"), ["id", "n"], [["=cmd|x", -1.5], ["-é", 2], ["007", None]])
    lines = ['"id","n"', '"\'=cmd|x",-1.5', '"\'-é",2', '"007",""']
    assert Path("t.csv").read_bytes() == "\r\n".join([*lines, ""]).encode("utf-8-sig")


def test_a_folder_has_one_writer():
    first = RunFolder(Path("run")).claim()
    with pytest.raises(InputError, match="Another run"):
        RunFolder(Path("run")).claim()
    first.release()
    assert RunFolder(Path("run")).claim().is_locked
