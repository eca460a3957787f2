"""A stored run's settings hold, unless the command names them."""

from pathlib import Path

import pytest
import torch

from harness.cli import main
from harness.state.run_folder import RunFolder
from tests.helpers import TINY_SPEECH, TINY_VISION, train

COMMAND = ["recipe=vision", *TINY_VISION, "trainer.max_steps=2"]


def config(folder="run"):
    return RunFolder(Path(folder)).read_config()


@pytest.mark.parametrize("epochs", [30, 31])
def test_a_stored_setting_survives_a_command_that_does_not_name_it(epochs, capsys):
    train(*TINY_SPEECH, "trainer.max_steps=1", f"trainer.max_epochs={epochs}", "optim.lr=0.02")
    assert train("resume=auto", "trainer.max_steps=2")["steps"] == 2
    assert (config()["trainer"]["max_epochs"], config()["optim"]["lr"]) == (epochs, 0.02)
    assert f"trainer.max_epochs={epochs} " in "".join(capsys.readouterr()).replace("\n", " ")


def test_what_the_command_names_wins_also_if_it_is_the_presets_value():
    train(*COMMAND, "optim.lr=0.02", "schedule=constant", "clip.limit=3")
    train(*COMMAND, "resume=auto", "trainer.max_steps=3", "optim.lr=1.5e-2", "schedule=linear")
    found = config()
    assert (found["optim"]["lr"], found["schedule"]["name"]) == (1.5e-2, "linear")
    assert found["clip"]["limit"] == 3


def test_another_choice_of_a_group_counts_as_named(capsys):
    train(*COMMAND)
    train(*COMMAND, "resume=auto", "optimizer=sgd", code=2)
    assert "optim.name cannot change on resume" in capsys.readouterr().err
    assert train("recipe=vision", *TINY_VISION, "experiment=smoke", "resume=auto")["steps"] == 20


def test_a_new_run_takes_the_shape_and_the_input_of_the_weights_that_it_starts_from():
    own = "model.stride=2", "recipe.features.normalise=clip", "model.dropout=0.3"
    train(*TINY_SPEECH, *own, "trainer.max_steps=1")
    train("init_from=run", "trainer.max_steps=1", "recipe.features.hop_ms=12", folder="next")
    model, features = config("next")["model"], config("next")["recipe"]["features"]
    assert (model["width"], model["stride"], model["dropout"]) == (16, 2, 0.1)
    assert (features["normalise"], features["hop_ms"]) == ("clip", 12)


def test_images_reach_those_weights_as_they_did():
    own = {"size": 10, "fit": "crop", "flip": False}
    train(*COMMAND, *(f"recipe.images.{key}={value}" for key, value in own.items()))
    train("recipe=vision", "init_from=run", "trainer.max_steps=1", folder="next")
    assert own.items() <= config("next")["recipe"]["images"].items()


class Small(torch.nn.Sequential):
    def __init__(self, num_classes, widths, depths):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 12, num_classes))


def test_a_setting_that_the_model_does_not_take_is_refused_with_the_way_to_remove_it(capsys):
    own = *COMMAND, f"model._target_={__name__}.Small"
    assert main(["train", *own, "hydra.run.dir=run"]) == 2
    error = capsys.readouterr().err
    assert "activation" in error and "~model.NAME" in error
    assert train(*own, "~model.activation")["steps"] == 2
