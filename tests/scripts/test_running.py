"""A script under `harness run` sees no difference, and heals as under `protect`."""

import json
import re
from pathlib import Path

import pytest

from tests.distributed.launching import torchrun
from tests.helpers import log_of, summary_of
from tests.scripts.launch import accuracy_in, as_without_us, harness_run, python, write

STEP = """
    optimizer.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
"""


def script(text):
    """STEP stands for the usual five lines."""

    def indented(match):
        return "\n".join(match[1] + line.strip() for line in STEP.strip().splitlines())

    return re.sub(r"(?m)^( *)STEP$", indented, text)


FORMS = {
    "inline": """
        model, optimizer = make(1.0 if "fast" in sys.argv else 1e-2)
        for epoch in range(8):
            right = 0
            for x, y in loader:
                STEP
                right += int((logits.argmax(1) == y).sum())
            if epoch == 2 and "broken" in sys.argv:
                model[0].weight.data[0, 0] = math.nan
            print(epoch, right, file=open("log.txt", "a"))
        show(model)
    """,
    "a function for each epoch": """
        def train(model, optimizer):
            total = 0.0
            for x, y in loader:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                total += loss.item()
                loss.backward()
                optimizer.step()
            print(total)

        model, optimizer = make(1.0 if "fast" in sys.argv else 1e-2)
        for epoch in range(8):
            train(model, optimizer)
            if epoch == 2 and "broken" in sys.argv:
                model[0].weight.data[0, 0] = math.nan
        show(model)
    """,
    "a method with a while loop": """
        class Solver:
            def fit(self, model, optimizer):
                self.__steps, batches = 0, iter(())
                while self.__steps < 160:
                    try:
                        x, y = next(batches)
                    except StopIteration:
                        batches = iter(loader)
                        x, y = next(batches)
                    STEP
                    self.__steps += 1
                    if self.__steps == 60 and "broken" in sys.argv:
                        model[0].weight.data[0, 0] = math.nan

        model, optimizer = make(1.0 if "fast" in sys.argv else 1e-2)
        Solver().fit(model, optimizer)
        show(model)
    """,
    "a step in another module": """
        import mine

        model, optimizer = make(1.0 if "fast" in sys.argv else 1e-2)
        for epoch in range(8):
            for x, y in loader:
                mine.update(model, optimizer, x, y)
            if epoch == 2 and "broken" in sys.argv:
                model[0].weight.data[0, 0] = math.nan
        show(model)
    """,
}


def write_form(form):
    write(script(FORMS[form]))
    module = f"import torch.nn.functional as F\ndef update(model, optimizer, x, y):{STEP}"
    Path("mine.py").write_text(module)


@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_script_ends_as_without_us(form):
    write_form(form)
    said = as_without_us()
    assert re.search(r"protecting \S+(train|mine)\.py:\d+-\d+, on the Replay rung", said)
    summary = summary_of("run")
    assert (summary["status"], summary["steps"], summary["extra_steps"]) == ("completed", 160, 0)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("fault", "cause"), [("nan", "bad_sample"), ("broken", "corrupt_state"), ("fast", "divergence")]
)
def test_a_script_heals(form, fault, cause):
    write_form(form)
    healed = harness_run("--run-dir", "run", "train.py", fault)
    assert accuracy_in(healed) >= accuracy_in(python("train.py")) - 0.03
    assert set(summary_of("run")["incidents"]) == {cause}
    assert "nan" not in healed.stdout


def test_a_bad_sample_is_named_once_and_the_scripts_log_has_each_line_once():
    write_form("inline")
    harness_run("--run-dir", "run", "train.py", "nan")
    assert [row["id"] for row in log_of("run", "quarantine")] == [37]
    assert summary_of("run")["quarantined"] == 1
    assert [line.split()[0] for line in Path("log.txt").read_text().splitlines()] == [*"01234567"]


def test_rewritten_code_is_not_cached_for_python_to_find():
    write_form("a step in another module")
    harness_run("train.py")
    assert not list(Path().glob("__pycache__/mine*"))


SURROUNDINGS = """
    import __main__, logging, pickle

    class Config:
        pass

    logging.basicConfig(stream=sys.stdout, format="%(funcName)s:%(lineno)d %(message)s", level=20)
    print(sys.argv[1:], __name__, __file__, sys.path[0], __main__.Config is Config)
    print(type(pickle.loads(pickle.dumps(Config()))), __spec__ and __spec__.name)
    model, optimizer = make()
    for x, y in DataLoader(loader.dataset, 16, shuffle=True, num_workers=1):
        loss = F.cross_entropy(model(x), y)
        logging.info("%.3f", loss.item())
        loss.backward()
        optimizer.step()
    show(model)
    sys.exit(3)
"""


@pytest.mark.parametrize("start", [["tools/train.py"], ["-m", "tools.train"]])
def test_the_script_sees_what_python_shows_it(start):
    write(SURROUNDINGS.replace("__file__", "__file__[-14:]"), "tools/train.py")
    as_without_us(*start, "--watch", "-m", "--", "x")
    assert summary_of("run")["status"] == "completed"


@pytest.mark.new_interpreters
def test_a_bug_ends_in_the_scripts_own_traceback_and_torch_is_not_imported_before_it():
    text = """
        model, optimizer = make()
        for number, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x), y)
            loss = loss.mean_of_all() if number == 5 else loss
            loss.backward()
            optimizer.step()
    """
    write(text)
    first = "import sys; print('torch' in sys.modules)"
    Path("train.py").write_text(first + Path("train.py").read_text())
    said = as_without_us()
    traceback = said[said.rindex("Traceback") :]
    assert re.findall(r'File ".*/(.*)", line (\d+)', traceback) == [("train.py", "29")]
    assert Path("run/postmortem/report.md").exists()


def test_an_error_that_the_script_handles_stays_its_own():
    write("""
        model, optimizer = make()
        for number, (x, y) in enumerate(loader):
            try:
                loss = F.cross_entropy(model(x), y)
                loss = loss + {}["extra"] if number % 5 == 4 else loss
                loss.backward()
                optimizer.step()
            except KeyError:
                print("skipped", number, loss.item())
        show(model)
    """)
    as_without_us()


def test_the_scripts_signal_handler_runs_between_steps():
    write("""
        import os, signal

        def save(*_):
            print("saving with", optimizer.state[model[0].bias]["step"].item(), "updates")

        signal.signal(signal.SIGUSR1, save)
        model, optimizer = make()
        for number, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x), y)
            if number == 3:
                os.kill(os.getpid(), signal.SIGUSR1)
            loss.backward()
            optimizer.step()
        print(signal.getsignal(signal.SIGUSR1) is save)
    """)
    assert harness_run("train.py").stdout == "saving with 4.0 updates\nTrue\n"


def test_each_fold_has_its_own_record_and_is_closed_before_it_is_tested():
    write(
        script("""
        import os

        for fold in range(3):
            model, optimizer = make()
            for epoch in range(2):
                for x, y in loader:
                    STEP
            print(fold, os.path.exists(["run", "run-2", "run-3"][fold] + "/summary.json"))
    """)
    )
    assert harness_run("--run-dir", "run", "train.py").stdout == "0 True\n1 True\n2 True\n"
    assert [summary_of(name)["steps"] for name in ("run", "run-2", "run-3")] == [40] * 3


def test_models_that_take_turns_are_not_mixed_up():
    write(
        script("""
        pairs = [make(), make()]
        for x, y in loader:
            for model, optimizer in pairs:
                STEP
        show(pairs[0][0]), show(pairs[1][0])
    """)
    )
    as_without_us()
    assert summary_of("run")["steps"] == 40
    assert accuracy_in(harness_run("train.py", "nan")) > 0.6


def test_training_inside_another_loops_validation_is_only_watched():
    write(
        script("""
        def probe():
            model, optimizer = make()
            for x, y in loader:
                STEP

        model, optimizer = make()
        for number, (x, y) in enumerate(loader):
            STEP
            if number % 8 == 7:
                probe()
        show(model)
    """)
    )
    assert "on the Watch rung: another step or optimizer has the run" in as_without_us()
    assert summary_of("run")["steps"] == 20


@pytest.mark.parametrize("fetch", ["before", "inside"])
def test_a_batch_that_comes_through_shared_variables_is_passed_over(fetch):
    write(f"""
        def forward():
            return F.cross_entropy(model(x), y)

        def draw(number):
            return X.split(16)[number % 20], Y.split(16)[number % 20]

        model, optimizer = make()
        x, y = draw(0)
        for number in range(60):
            optimizer.zero_grad()
            loss = forward()
            {"x, y = draw(number + 1)" * (fetch == "inside")}
            loss.backward()
            optimizer.step()
            {"x, y = draw(number + 1)" * (fetch == "before")}
        show(model)
    """)
    assert accuracy_in(harness_run("--run-dir", "run", "train.py", "nan")) > 0.7
    assert summary_of("run")["incidents"] == {"bad_batch": 3}


def test_validation_in_the_training_loop_is_no_step():
    write("""
        model, optimizer = make()
        for phase in ["train", "valid"] * 2:
            for x, y in loader:
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    loss = F.cross_entropy(model(x), y)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
        show(model)
    """)
    as_without_us()
    assert summary_of("run")["steps"] == 40


def test_the_loss_is_recorded_without_the_loss_scale():
    write("""
        model, optimizer = make()
        scaler = torch.amp.GradScaler("cpu")
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        show(model)
    """)
    as_without_us()
    assert 0.3 < log_of("run", "metrics")[-1]["loss"] < 1.5


def test_lazy_layers_are_protected_from_the_second_step():
    write(
        script("""
        model = nn.LazyLinear(4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader:
            STEP
        show(model)
    """)
    )
    assert "Watch" not in as_without_us()
    assert summary_of("run")["steps"] == 19


@pytest.mark.parametrize("flags", [["--watch"], []])
def test_a_step_that_is_only_watched_runs_as_ever_and_gets_a_report(flags):
    write("""
        def steps():
            for x, y in loader:
                loss = F.cross_entropy(model(x), y)
                yield loss
                loss.backward()
                optimizer.step()

        model, optimizer = make()
        print(len(list(steps())))
        show(model)
    """)
    said = as_without_us("train.py", "nan", flags=["--run-dir", "run", *flags])
    assert f"on the Watch rung{'.' if flags else ': it yields or awaits'}" in said
    assert "has a gradient that is not finite" in Path("run/postmortem/report.md").read_text()


def test_a_script_that_uses_the_harness_itself_is_left_to_that():
    Path("mine.py").write_text(
        f"import torch.nn.functional as F\ndef update(model, optimizer, x, y):{STEP}"
    )
    write("""
        import harness, mine

        model, optimizer = make()
        with harness.protect(mine.update, model, optimizer, quiet=True) as step:
            for x, y in loader:
                step(model, optimizer, x, y)
        print(step.summary.status)
    """)
    assert (as_without_us(), Path("run").exists()) == ("", False)


@pytest.mark.further
@pytest.mark.new_interpreters
@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiled_code(compiled):
    write(
        script(f"""
        def step(x, y):
            STEP
            return loss

        model, optimizer = make()
        {compiled} = torch.compile({compiled}, backend="aot_eager")
        for x, y in loader:
            loss = step(x, y)
        print(math.isfinite(loss.item()))
        show(model)
    """)
    )
    assert "on the Replay rung" in as_without_us()
    assert harness_run("train.py", "nan").stdout.startswith("True")


def test_accelerate():
    write("""
        from accelerate import Accelerator

        accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
        model, optimizer, loader = accelerator.prepare(*make(), loader)
        for epoch in range(3):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(F.cross_entropy(model(x), y))
                    optimizer.step()
                    optimizer.zero_grad()
        show(model)
    """)
    assert "on the Replay rung" in as_without_us()
    assert accuracy_in(harness_run("--run-dir", "nan", "train.py", "nan")) > 0.7
    assert [row["id"] for row in log_of("nan", "quarantine")] == [37]


def test_torchrun():
    write(
        script("""
        import json
        import torch.distributed as dist

        dist.init_process_group("gloo")
        model, optimizer = make()
        model = nn.parallel.DistributedDataParallel(model)
        sampler = torch.utils.data.DistributedSampler(loader.dataset)
        for epoch in range(3):
            for x, y in DataLoader(loader.dataset, 16, sampler=sampler):
                STEP
        json.dump(model.module[0].bias.tolist(), open(f"rank{dist.get_rank()}.json", "w"))
        dist.destroy_process_group()
    """)
    )
    assert torchrun("-m", "harness", "run", "--run-dir", "run", "train.py", "nan") == [0]
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert summary_of("run")["incidents"] == {"bad_sample": 3}
    assert [row["id"] for row in log_of("run", "quarantine")] == [37]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the script"),
        (["missing.py"], "missing.py is not a Python file"),
        (["-m", "missing.train"], "There is no module named missing.train"),
        (["--debug", "train.py"], "--debug needs --replay"),
        (["--replay", "nowhere", "train.py"], "holds no post-mortem"),
    ],
)
def test_a_wrong_command_gets_a_short_error(arguments, message):
    process = harness_run(*arguments)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert message in process.stderr


def test_a_batch_that_is_only_asked_for_its_length_afterwards_can_be_split():
    write("""
        model, optimizer = make()
        seen = 0
        for x, y in loader:
            x = x.to("cpu").clone()
            if len(x) > int(sys.argv[1]):
                raise torch.OutOfMemoryError("out of memory")
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            seen += x.size(0)
        print(seen)
    """)
    assert harness_run("--run-dir", "run", "train.py", "8").stdout == "320\n"
    assert "Split into 2 micro-batches" in log_of("run", "incidents")[0]["message"]
