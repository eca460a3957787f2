import json
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from harness.integrations.transformers import Trainer
from harness.process.secrets import HIDDEN, command_without_secrets, hider
from tests import helpers
from tests.helpers import ROOT, Blobs, fit, log_of
from tests.integrations import trainers

SECRET = "s3cr3t-0123456789"
SCRIPT = """
from tests.helpers import fit
fit(run_dir="../run", max_steps=3, resume="auto")
"""


def attempts_of(folder):
    return json.loads(Path(folder, "record.json").read_text())["attempts"]


def git(*arguments):
    who = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", "-C", "code", *who, *arguments], text=True).strip()


@pytest.mark.new_interpreters
def test_each_attempt_records_its_command_and_commit_and_no_secret(monkeypatch):
    Path("code").mkdir()
    Path("code/train it.py").write_text(SCRIPT)
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MY_SETTING", "of-the-environment")

    def start():
        words = [sys.executable, "train it.py", "--lr", "0.1", "--api-key", SECRET]
        subprocess.run(words, cwd="code", check=True)

    start()
    Path("code/train it.py").write_text(SCRIPT.replace("3", "5"))
    Path("code/notes.txt").touch()
    Path("code/new.py").touch()
    start()
    first, second = attempts_of("run")
    assert first["command"][1:] == ["train it.py", "--lr", "0.1", "--api-key", HIDDEN]
    assert (first["git"]["commit"], first["git"]["is_changed"]) == (git("rev-parse", "HEAD"), False)
    assert (second["step"], second["git"]["changed"]) == (3, ["train it.py", "new.py"])
    assert first["packages"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert first["hardware"]["device"] == "cpu"
    for path in filter(Path.is_file, Path("run").rglob("*")):
        assert SECRET.encode() not in path.read_bytes()
        assert b"of-the-environment" not in path.read_bytes()


def test_the_optimizers_real_settings_are_recorded():
    model = helpers.make_model()
    run = fit(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.05, 0.8), max_steps=2)
    (optimizer,) = attempts_of(run.run_dir)[0]["arguments"]["optimizers"]
    assert (optimizer["class"], optimizer["groups"][0]["momentum"]) == ("SGD", 0.8)


@pytest.mark.parametrize(
    "words",
    [
        ["--hub_token", SECRET],
        ["--openai_key", SECRET],
        ["--pass", "s3cr3t"],
        ["--opts", "HUB.TOKEN", SECRET],
        [f"postgres://me:a/{SECRET}@example.invalid"],
        [f"--wandb-key={SECRET}"],
        [f"+model.token={SECRET}"],
        [f"db.password={SECRET} and more"],
        [f"data=https://me:{SECRET}@example.invalid/a.tar"],
        [f"https://example.invalid/a.tar?X-Amz-Signature={SECRET}&b=1"],
        ["--login", "hf_" + "s3cr3t" * 6],
        ["-k", "s3cr3t-of-the-environment"],
        ["--options", f'{{"apiKey": "{SECRET}"}}'],
    ],
)
def test_a_secret_in_a_command_is_hidden(words, monkeypatch):
    monkeypatch.setenv("SOME_SERVICE_KEY", "s3cr3t-of-the-environment")
    assert "s3cr3t" not in " ".join(command_without_secrets(words))


def test_ordinary_words_are_kept(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("PWD", str(Path.cwd()))
    words = ["--max_tokens", "512", "--pad_token", "<pad>", "--tokenizer=gpt2", "x=false"]
    words += ["--use-token", "--fast", "data/task-aaaaaaaaaaaaaaaaaaaaaaaaaa", "me@host:data"]
    words += ["--label_key", "text", "--bypass", "all", f"{Path.cwd()}/run"]
    assert command_without_secrets(words) == words
    assert hider()("invalid token: 5") == "invalid token: 5"


def test_a_hubs_token_in_the_models_settings_is_not_stored():
    Path("other.py").write_text(
        "import torch\ndef make(token, **sizes):\n    return torch.nn.Linear(**sizes)\n"
    )
    token = "hf_" + "a1" * 17
    helpers.train(*helpers.own_recipe(), "model._target_=other.make", f"+model.token={token}")
    stored = filter(Path.is_file, Path("run").rglob("*"))
    assert not [path for path in stored if token.encode() in path.read_bytes()]


class Validated(trainers.Module):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(self.model, batch))
        self.log("val/acc", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())


@pytest.mark.filterwarnings("ignore")
def test_lightning_gives_its_arguments_and_its_validations():
    saver = pl.callbacks.ModelCheckpoint("saved", monitor="val/acc", mode="max")
    options = {"callbacks": [saver], "enable_checkpointing": True, "gradient_clip_val": 0.7}
    trainer = trainers.lightning_trainer(max_epochs=3, run_dir="run", **options)
    trainer.fit(Validated(), DataLoader(Blobs(), 16), DataLoader(Blobs(seed=1), 32))
    summary, names = trainer.summary, ("val/loss", "val/acc")
    assert summary.metrics == {name: trainer.callback_metrics[name].item() for name in names}
    assert summary.best["metrics"]["val/acc"] == saver.best_model_score.item()
    assert [row["step"] for row in log_of("run", "metrics") if "val/acc" in row] == [20, 40, 60]
    arguments = attempts_of("run")[0]["arguments"]
    assert (arguments["trainer"]["gradient_clip_val"], arguments["batch_size"]) == (0.7, 16)
    assert "ModelCheckpoint" in arguments["trainer"]["callbacks"]
    assert f"val/acc {summary.metrics['val/acc']:.4g}" in Path("run/report.html").read_text()


@pytest.mark.filterwarnings("ignore")
def test_a_resumed_trainer_names_no_best_since_that_may_lie_before_its_checkpoint():
    def trained(epochs, checkpoint=None):
        saver = pl.callbacks.ModelCheckpoint("saved", "best", monitor="val/loss")
        options = {"callbacks": [saver], "enable_checkpointing": True}
        trainer = trainers.lightning_trainer(max_epochs=epochs, **options)
        loaders = DataLoader(Blobs(), 16), DataLoader(Blobs(seed=1), 32)
        trainer.fit(Validated(), *loaders, ckpt_path=checkpoint)
        return trainer.summary

    assert trained(1).best["step"] == 20
    resumed = trained(2, "saved/best.ckpt")
    assert (resumed.steps, resumed.best, "val/loss" in resumed.metrics) == (40, None, True)


@pytest.mark.filterwarnings("ignore")
def test_transformers_gives_its_arguments_and_its_validations():
    args = trainers.arguments(max_steps=20, eval_strategy="steps", eval_steps=10, hub_token=SECRET)
    data = Blobs(), Blobs(seed=1)
    trainer = Trainer(trainers.Wrapped(), args, trainers.collate, *data, run_dir="run")
    trainer.train()
    losses = [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]
    assert trainer.summary.metrics == {"eval_loss": losses[-1]}
    assert [row["eval_loss"] for row in log_of("run", "metrics") if "eval_loss" in row] == losses
    assert attempts_of("run")[0]["arguments"]["trainer"]["eval_steps"] == 10
    assert SECRET not in Path("run/record.json").read_text()
