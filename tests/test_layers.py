"""Imports point one way, as docs/architecture.md lays them out."""

import ast
import re

from tests.helpers import ROOT

LAYERS = [
    *(
        "errors",
        "output",
        "restart",
        "seeding",
        "devices",
        "sharding",
        "nest",
        "metric_names",
        "config",
    ),
    *("interrupts", "distributed", "code_owners", "state", "data"),
    *("numerics", "recipe", "transfer", "step", "transcriber", "tracing", "healing", "checks"),
    *("watchdog", "postmortem", "reporting"),
    *("trainer", "api", "integrations", "drills", "doctor", "cli", "__main__", "__init__"),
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
    assert writers == {"healing/healer.py", "healing/remedies.py", "healing/rollbacks.py"}


def test_only_the_numerics_know_ctc():
    knowing = {
        name
        for name, path in sources().items()
        if re.search(r"(?i)(?<![a-z])ctc", path.read_text())
    }
    # The public name, the examples in the command's help, and a key of the first format.
    allowed = {"__init__.py", "cli/__init__.py", "state/migrations.py"}
    assert {name for name in knowing if not name.startswith("numerics/")} == allowed
