"""Ordinary scripts that healing could mislead."""

import pytest

from tests.helpers import log_of, summary_of
from tests.scripts.launch import accuracy_in, as_without_us, harness_run, write

REGRESS = """
def fit(lr):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for x, y in [*loader] * 3:
        loss = F.mse_loss(model(x)[:, 0], y.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
"""
SEARCHES = {
    "a grid": REGRESS + "for lr in 3.0, 0.03:\n    print(fit(lr))",
    "a comprehension": REGRESS + "print([fit(lr) for lr in (3.0, 0.03)])",
    "a range test": """
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for number, (x, y) in enumerate([*loader] * 5):
            optimizer.param_groups[0]["lr"] *= 1.3
            loss = F.mse_loss(model(x)[:, 0], y.float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if not math.isfinite(loss.item()):
                break
        print(number)
    """,
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_scripts_own_search_sees_its_rates_as_they_are(name):
    write(SEARCHES[name])
    as_without_us()
    assert summary_of("run")["lr_scale"] == 1


def test_a_replay_waits_for_the_loop_that_failed():
    write("""
        def train(criterion):
            model, optimizer = make()
            for x, y in loader:
                optimizer.zero_grad()
                criterion(model(x), y).backward()
                optimizer.step()

        train(F.cross_entropy)
        train(lambda logits, y: (logits * 0 + len(sys.argv) - 1).sqrt().sum())
    """)
    assert harness_run("--run-dir", "run", "train.py").returncode == 1
    assert harness_run("--replay", "run-2", "train.py").returncode == 1
    assert harness_run("--replay", "run-2", "train.py", "mended").returncode == 0


@pytest.mark.parametrize(
    ("inside", "after"),
    [
        ("right = (logits.argmax(1) == y).sum().item()", "kept.append(right)"),
        ("total = loss.item() * len(x)", "kept.append(total)"),
        ("total += loss.item() * len(x)", ""),
        ("kept.append(logits.detach())", ""),
    ],
)
def test_a_split_never_halves_a_scripts_sums(inside, after):
    write(f"""
        model, optimizer = make()
        kept, total = [], 0.0
        for number, (x, y) in enumerate(loader):
            logits = model(x)
            if len(x) > 8 and number > 3:
                raise torch.OutOfMemoryError("out of memory")
            loss = F.cross_entropy(logits, y)
            {inside}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            {after}
    """)
    assert harness_run("--run-dir", "run", "train.py").returncode == 1
    assert "which would change `" in summary_of("run")["error"]


def test_predictions_stay_in_step_with_their_labels():
    write("""
        model, optimizer = make()
        for epoch in range(4):
            guesses, labels = [], []
            for x, y in DataLoader(loader.dataset, 160):
                logits = model(x) + 9 * F.one_hot(y, 4)
                guesses.append(logits.argmax(1))
                optimizer.zero_grad()
                F.cross_entropy(logits, y).backward()
                optimizer.step()
                labels.append(y)
        print(int((torch.cat(guesses) != torch.cat(labels)).sum()))
    """)
    assert harness_run("train.py", "nan").stdout == "1\n"


def test_a_batch_that_is_sliced_inside_the_step_is_passed_over_whole_even_the_first():
    write("""
        model, optimizer = make()
        for at in [*range(0, 320, 40)] * 6:
            loss = F.cross_entropy(model(X[at : at + 40]), Y[at : at + 40])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        show(model)
    """)
    assert accuracy_in(harness_run("--run-dir", "run", "train.py", "nan")) > 0.7
    assert summary_of("run")["left_out"][0].startswith("6 whole batches")


def test_a_feature_is_never_taken_for_a_sample():
    write("""
        model, optimizer = make()
        for x, y in zip(X[37:60], Y[37:60]):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    """)
    harness_run("--run-dir", "run", "train.py", "nan")
    assert [each["cause"] for each in log_of("run", "incidents")] == ["bad_batch"]


@pytest.mark.parametrize(("epochs", "is_late"), [(4, False), (2, True)])
def test_a_model_that_the_loop_tests_in_each_epoch_is_the_healed_one(epochs, is_late):
    write(f"""
        model, optimizer = make(3.0)
        for epoch in range({epochs}):
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            show(model)
    """)
    accuracy = accuracy_in(harness_run("--run-dir", "run", "train.py"))
    summary = summary_of("run")
    assert summary["incidents"] == {"divergence": 1}
    assert ("The last rollback came when" in str(summary["warnings"])) == is_late
    assert is_late or accuracy > 0.75
