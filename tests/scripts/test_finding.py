"""The step is found in the forms that people write, and means the same as a function."""

import ast
import re
import textwrap
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from harness.loops.scripts import entry
from harness.loops.scripts.finding import Finder
from harness.loops.scripts.rewriting import compile_with_sites

# In each, the step reaches from the line with `# <` to the one with `# >`.
FORMS = {
    "logging around it": """
        for i, (x, y) in enumerate(loader):
            if i % 10 == 0:
                validate(model)
            x, y = x.to(device), y.to(device)  # <
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()  # >
            scheduler.step()
            print(loss)
    """,
    "a batch from an iterator": """
        while step < last:
            optimizer.zero_grad()
            try:
                x, y = next(batches)
            except StopIteration:
                batches = iter(loader)
                x, y = next(batches)
            scaler.scale(model(x, y)).backward()  # <
            scaler.step(optimizer)
            scaler.update()  # >
            step += 1
    """,
    "rows of two tensors": """
        for it in range(100):
            ix = torch.randint(0, 100, (32,))
            xb = X[ix].to(device)
            yb = Y[ix]
            emb = C[xb]  # <
            loss = F.cross_entropy(emb @ W, yb)
            loss.backward()
            for p in parameters:
                p.data += -0.1 * p.grad  # >
    """,
    "one loop for training and validation": """
        for x, y in loaders[phase]:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = criterion(model(x), y)  # <
                if phase == "train":
                    loss.backward()
                    optimizer.step()  # >
            total += loss.item()
    """,
    "a replay buffer": """
        for t in range(steps):
            obs, reward = env.step(policy(obs))
            rb.add(obs, reward)
            if t > start:
                data = rb.sample(args.batch_size)
                with torch.no_grad():  # <
                    target = target_net(data.next)
                loss = F.mse_loss(net(data.obs), target)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()  # >
    """,
    "a critic with several updates": """
        for real in loader:
            for _ in range(5):  # <
                critic_loss(real).backward()
                d_optimizer.step()
            generator_loss().backward()
            g_optimizer.step()  # >
    """,
    "functions inside the loop": """
        for x in loader:
            def forward():  # <
                return model(x)
            def update(loss):
                loss.backward()
                optimizer.step()
            loss = forward()
            update(loss)  # >
    """,
    "a loss in an attribute": """
        for x in loader:
            self.logits = model(x)  # <
            self.loss = criterion(self.logits)
            self.loss.backward()
            self.optimizer.step()  # >
    """,
    "a closure": """
        def closure():
            loss = model(X)
            loss.backward()
            return loss
        for i in range(10):
            optimizer.step(closure)  # < # >
    """,
    "accumulation with Accelerate": """
        for batch in loader:
            with accelerator.accumulate(model):  # <
                accelerator.backward(model(**batch).loss)
                optimizer.step()  # >
    """,
    "a function that another file calls": """
        def update(self, batch):
            self.calls += 1
            loss = self.model(batch)  # <
            loss.backward()
            self.optimizer.step()  # >
            return loss.item()
    """,
}


def lines_with(mark, source):
    return [number for number, line in enumerate(source.splitlines(), 1) if mark in line]


@pytest.mark.parametrize("name", FORMS)
def test_the_step_reaches_from_its_forward_pass_to_its_update(name):
    source = textwrap.dedent(FORMS[name])
    steps = [region.statements for region in Finder(ast.parse(source)).regions()]
    widest = min(steps, key=lambda statements: statements[0].lineno)
    found = widest[0].lineno, widest[-1].end_lineno
    assert found == (*lines_with("# <", source), *lines_with("# >", source))


def test_an_attack_on_the_inputs_is_no_step():
    source = "for _ in range(9):\n model(x).backward()\n x.data += x.grad\noptimizer.step()"
    assert not list(Finder(ast.parse(source)).regions())


# `b` stands for a backward pass and an update, and `seen` collects what the program computes.
PROGRAMS = {
    "variables of all kinds": """
        total, last = 0, None
        for x in range(6):
            x = x * 2
            if x % 4:
                rare = x
            for part in range(2):
                total += part + x
            squares = [x * k for k in range(3)]
            b(x, total, squares, rare if x else 0)
            seen.append((x, total, squares, last))
            last = part
        seen.append((rare, x))
    """,
    "leaving the step": """
        for x in range(9):
            y = x + 1
            if y == 2:
                continue
            for k in range(5):
                if k == 2:
                    break
            else:
                continue
            if y == 6:
                break
            b(y, k)
            seen.append((y, k))
        seen.append(y)
    """,
    "functions that share its variables": """
        def helper():
            return x + y
        for x in range(3):
            y = x * 10
            z = helper() + y
            b(z)
            seen.append(helper())
    """,
    "a variable that is deleted": """
        for x in range(3):
            y = x + 1
            w = y
            del y
            b(w)
            del w
            seen.append(x)
    """,
    "a handler reads it": """
        try:
            for x in range(3):
                y = x + 1
                b(y)
                if x == 1:
                    raise KeyError
        except KeyError:
            seen.append(y)
    """,
    "the loop's condition reads it": """
        loss, n = 9, 0
        while loss > 5:
            n += 1
            loss = 9 - n
            b(loss)
        seen.append(n)
    """,
    "all variables are asked for": """
        for x in range(2):
            y = x + 1
            b(y)
            seen.append(eval("y"))
    """,
}
IN_A_FUNCTION = {
    "returning from the step": """
        for x in range(9):
            y = x + 1
            if y == 3:
                return seen.append(y)
            b(y)
    """,
    "a global and a nonlocal": """
        global counter
        calls = counter = 0
        def count():
            nonlocal calls
            calls += 1
            return counter
        for x in range(3):
            counter = x + 1
            y = count() + calls + counter
            b(y)
            seen.append((y, calls))
    """,
}


def outcome(code):
    quiet = SimpleNamespace(backward=lambda *values: seen.append(values), step=lambda: None)
    seen = []
    exec(code, {"seen": seen, "model": quiet, "optimizer": quiet})
    return seen


@pytest.mark.parametrize(
    ("name", "is_a_function"),
    [(n, True) for n in PROGRAMS | IN_A_FUNCTION] + [(n, False) for n in PROGRAMS],
)
def test_a_lifted_step_computes_what_its_statements_do(name, is_a_function, monkeypatch):
    source = textwrap.dedent((PROGRAMS | IN_A_FUNCTION)[name])
    source = re.sub(r"\bb(\(.*\))", r"model.backward\1; optimizer.step()", source)
    if is_a_function:
        source = f"def main():{textwrap.indent(source, '    ')}\nmain()"
    code, (site,) = compile_with_sites(source.encode(), "train.py")
    taken = []

    def take(key, step, inputs):
        taken.append(step.__code__.co_name)
        kept = {*site.outputs, "break", "continue", "return"}
        return {name: value for name, value in step(**inputs).items() if name in kept}

    session = SimpleNamespace(protects=bool, take=take, loop=nullcontext)
    monkeypatch.setattr(entry, "session", session)
    assert outcome(code) == outcome(source)
    assert set(taken) == {"main" if is_a_function else "<module>"}
    monkeypatch.setattr(entry, "session", None)
    assert outcome(code) == outcome(source)
