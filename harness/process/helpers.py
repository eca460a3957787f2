"""Start one of our modules in a process of its own."""

import sys
from pathlib import Path

ROOT = str(Path(__file__).parents[2])


def command_for(module: str, *arguments: object, flags: tuple[str, ...] = ("-P",)) -> list[str]:
    """It calls the module's `main`, and imports nothing from the working folder."""
    start = f"import sys; sys.path.append(sys.argv.pop()); import {module} as m; m.main()"
    return [sys.executable, *flags, "-c", start, *map(str, arguments), ROOT]
