"""Imports point one way, as docs/architecture.md lays them out."""

import ast
import re
from functools import cache

from tests.helpers import ROOT

LAYERS = [
    *("errors", "devices", "tensors", "config", "process", "distributed", "state", "data"),
    *("numerics", "tasks", "step", "tracing", "healing", "checks", "watchdog", "postmortem"),
    *("reporting", "resources", "trainer", "loops", "integrations", "doctor", "cli"),
    *("__main__", "__init__"),
]
MUTATORS = {"add", "update", "setdefault", "pop", "clear", "discard", "remove", "extend"}


def test_each_package_imports_only_from_those_below_it():
    for path in (ROOT / "harness").rglob("*.py"):
        own = path.relative_to(ROOT / "harness").parts[0].removesuffix(".py")
        imported = re.findall(r"(?m)^ *from harness(?:\.| import )(\w+)", path.read_text())
        assert set(imported) - {"__version__"} <= set(LAYERS[: LAYERS.index(own) + 1]), path


def sources():
    return {p.relative_to(ROOT / "harness").as_posix(): p for p in (ROOT / "harness").rglob("*.py")}


def test_only_the_healer_writes_to_the_overrides():
    def writes(node):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in MUTATORS:
            node = node.func
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return False
        return bool(re.search(r"\boverrides\.\w", ast.unparse(node)))

    trees = {name: ast.parse(path.read_text()) for name, path in sources().items()}
    writers = {name for name, tree in trees.items() if any(map(writes, ast.walk(tree)))}
    writers -= {"state/migrations.py"}  # It edits a stored dict.
    own = "healer", "remedies", "rollbacks", "false_alarms"
    assert writers == {f"healing/{name}.py" for name in own}


@cache
def defined_in(package, kind):
    trees = (ast.parse(path.read_text()) for n, path in sources().items() if n.startswith(package))
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def subclasses_of(base):
    classes = defined_in("", ast.ClassDef)
    names = {each.name for each in classes if base in map(ast.unparse, each.bases)}
    return names.union(*map(subclasses_of, names))


def test_there_are_two_train_modules_three_sources_and_one_driver():
    assert subclasses_of("TrainModule") == {"LossModule", "FunctionModule"}
    assert subclasses_of("BatchSource") == {"MapSource", "StreamSource", "RecordedSource"}
    assert not subclasses_of("Driver")


def test_healing_has_one_replay_and_one_vote():
    def callers_of(pattern):
        functions = defined_in("healing/", ast.FunctionDef)
        return {each.name for each in functions if re.search(pattern, ast.unparse(each.body))}

    assert callers_of(r"(self|transaction|_transaction\(\)|main)\.run\(") == {"step", "replay"}
    assert callers_of(r"\bvote\(") == {"run"}


def test_the_healer_knows_capabilities_and_never_its_caller():
    names = {each.id for each in defined_in("healing/", ast.Name)}
    names |= {each.attr for each in defined_in("healing/", ast.Attribute)}
    callers = subclasses_of("TrainModule") | subclasses_of("BatchSource")
    assert not names & {*callers, "entry", "has_a_loop", "user_loop", "adapter", "function"}
    assigned = (each for each in defined_in("", ast.Attribute) if isinstance(each.ctx, ast.Store))
    fixed = {"can", "knows_its_length", "forgets", "knows_its_samples", "has_all_samples"}
    assert not fixed & {each.attr for each in assigned}


def test_only_the_numerics_know_ctc():
    knowing = {
        name
        for name, path in sources().items()
        if re.search(r"(?i)(?<![a-z])ctc", path.read_text())
    }
    # The public name, the examples in the command's help, and a key of the first format.
    allowed = {"__init__.py", "cli/__init__.py", "state/migrations.py"}
    assert {name for name in knowing if not name.startswith("numerics/")} == allowed
