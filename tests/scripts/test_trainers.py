"""A script's own trainer heals under `harness run`, and any run's failing step can be replayed."""

from pathlib import Path

import pytest

from tests.helpers import log_of, summary_of
from tests.scripts.launch import accuracy_in, as_without_us, harness_run, write

LOSS = """
def loss_of(logits, x, y):
    faulty = (x[:, 0] - 10).clamp(min=0) * logits[:, 0] if "faulty" in sys.argv else torch.ones(1)
    return F.cross_entropy(logits, y) + 0 * faulty.sqrt().sum()
"""
LIGHTNING = """
import {package} as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, _ = make()

    def training_step(self, batch):
        return loss_of(self.net(batch[0]), *batch)

    def configure_optimizers(self):
        return {optimizer}

module = Module()
quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
trainer = pl.Trainer(max_epochs=3, accelerator="cpu", accumulate_grad_batches={accumulate}, **quiet)
trainer.fit(module, loader)
print(type(trainer) is pl.Trainer)
show(module.net)
"""
ADAM = {"optimizer": "torch.optim.Adam(self.parameters(), 1e-2)", "accumulate": 2}
SCRIPTS = {
    "lightning": LIGHTNING.format(package="lightning", **ADAM),
    "pytorch_lightning": LIGHTNING.format(package="pytorch_lightning", **ADAM),
    "transformers": """
import transformers

class Mine(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return loss_of(model(inputs["x"]), inputs["x"], inputs["y"])

model, _ = make()
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=16, learning_rate=2e-2, use_cpu=True, report_to=[],
    save_strategy="no", disable_tqdm=True, remove_unused_columns=False,
)
trainer = Mine(model, arguments, train_dataset=[{"x": x, "y": y} for x, y in zip(X, Y)])
trainer.remove_callback(transformers.PrinterCallback)
trainer.train()
show(model)
""",
}
PROTECT = """
import harness

def step(x, y):
    optimizer.zero_grad()
    loss_of(model(x), x, y).backward()
    optimizer.step()

model, optimizer = make()
with harness.protect(step, run_dir="run") as protected:
    for x, y in loader:
        protected(x, y)
open("model.pt", "w")
"""


@pytest.mark.parametrize(
    "name",
    [
        "lightning",
        "transformers",
        pytest.param("pytorch_lightning", marks=pytest.mark.new_interpreters),
    ],
)
def test_a_stock_trainer_heals(name):
    write(LOSS + SCRIPTS[name])
    as_without_us()
    assert summary_of("run")["status"] == "completed"
    assert accuracy_in(harness_run("--run-dir", "nan", "train.py", "nan")) > 0.7
    assert [row["id"] for row in log_of("nan", "quarantine")] == [37]


def test_a_trainer_that_cannot_be_healed_runs_as_ever():
    lbfgs = "torch.optim.LBFGS(self.parameters(), 0.01, max_iter=2)"
    write(LOSS + LIGHTNING.format(package="lightning", optimizer=lbfgs, accumulate=1))
    assert "on the Watch rung: Healing does not work with LBFGS" in as_without_us()


@pytest.mark.parametrize("name", ["lightning", "transformers", "protect"])
def test_a_replay_tells_a_mended_step_from_a_faulty_one(name):
    write(LOSS + (SCRIPTS | {"protect": PROTECT})[name])
    assert harness_run("--run-dir", "run", "train.py", "faulty").returncode == 1
    files = {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}
    faulty = harness_run("--replay", "run", "train.py", "faulty")
    assert (faulty.returncode, "First bad operation: sqrt" in faulty.stdout) == (1, True)
    mended = harness_run("--replay", "run", "train.py")
    assert (mended.returncode, mended.stdout[:17]) == (0, "The fault is gone"), mended.stderr
    assert files == {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


def test_a_replay_allows_for_another_optimizer_and_refuses_another_model():
    text = """
        model = nn.Linear(8, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for number, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y) + (len(sys.argv) if number < 5 else len(None))
            loss.backward()
            optimizer.step()
    """
    write(text)
    assert harness_run("--run-dir", "run", "train.py").returncode == 1
    assert "still there: TypeError" in harness_run("--replay", "run", "train.py").stdout
    write(text.replace("None", "()").replace("Adam", "SGD"))
    assert harness_run("--replay", "run", "train.py").returncode == 0
    write(text.replace("Linear(8, 4)", "Linear(8, 5)"))
    assert "The model is not the one in" in harness_run("--replay", "run", "train.py").stderr
