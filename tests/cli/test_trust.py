"""Continuing a stranger's run folder runs none of the code that it names."""

from pathlib import Path

import pytest

from harness.cli import main
from harness.state.run_folder import RunFolder
from tests.helpers import TINY_VISION, own_recipe, summary_of, train

COMMAND = ["recipe=vision", *TINY_VISION, "trainer.max_steps=2"]
LONGER = "trainer.max_steps=3"
PLANTED = "open('ran', 'w').close()\ndef track(event, record): pass\n"


def tamper(**changes):
    folder = RunFolder(Path("run"))
    config = folder.read_config()
    for key, value in changes.items():
        is_section = isinstance(value, dict) and "_target_" not in value
        config[key] = config[key] | value if is_section else value
    folder.write_config(config)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "resuming",
    [
        ["train", "resume=run"],
        ["train", "resume=auto", "hydra.run.dir=run", "recipe=vision"],
        ["check", "resume=run", "recipe=vision"],
    ],
)
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model": {"_target_": "os.system", "command": "touch ran"}}, "model._target_=os.system"),
        ({"recipe": {"_target_": "run.planted.track"}}, "recipe._target_=run.planted.track"),
        ({"callback": "run.planted.track"}, "callback=run.planted.track"),
        ({"data": {"allow_commands": True}}, "data.allow_commands=True"),
        ({"model": {"weights_only": False}}, "model.weights_only=False"),
    ],
)
def test_code_that_only_the_folder_names_is_refused(resuming, changes, named, capsys):
    train(*COMMAND)
    Path("run/planted.py").write_text(PLANTED)
    tamper(**changes)
    assert main([*resuming, LONGER]) == 2
    error = capsys.readouterr().err
    assert named in error and "--trust" in error
    assert not Path("ran").exists()


def test_the_config_in_a_checkpoint_needs_trust_too(capsys):
    Path("tracker.py").write_text("def track(event, record): pass\n")
    train(*COMMAND, "callback=tracker.track")
    Path("run/config.yaml").unlink()
    assert main(["train", "resume=run", LONGER]) == 2
    assert "callback=tracker.track" in capsys.readouterr().err
    assert main(["train", "resume=run", LONGER, "callback=null"]) == 0


def test_code_that_the_command_names_or_trusts_runs():
    mine = own_recipe()
    train(*mine)
    ways = [["--trust", "resume=run"], ["resume=run", *mine], [*mine, "resume=auto"]]
    for steps, way in enumerate(ways, 41):
        assert main(["train", *way, "hydra.run.dir=run", f"trainer.max_steps={steps}"]) == 0
        assert summary_of("run")["steps"] == steps
    assert main(["train", "resume=run", "recipe._target_=mine.Own"]) == 2  # The model is left.
