"""Imports point one way, as docs/architecture.md lays them out."""

import re

from tests.helpers import ROOT

LAYERS = [
    *("errors", "seeding", "nest", "config", "interrupts", "distributed", "state", "data"),
    *("numerics", "recipe", "transfer", "step", "tracing", "healing", "postmortem", "reporting"),
    *("trainer", "api", "integrations", "drills", "cli", "__main__", "__init__"),
]


def test_each_package_imports_only_from_those_below_it():
    for path in (ROOT / "harness").rglob("*.py"):
        own = path.relative_to(ROOT / "harness").parts[0].removesuffix(".py")
        imported = re.findall(r"(?m)^ *from harness(?:\.| import )(\w+)", path.read_text())
        assert set(imported) <= set(LAYERS[: LAYERS.index(own) + 1]), path
