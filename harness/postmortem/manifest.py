"""Read a bundle's bundle.json. This module does not import torch."""

from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.state import files
from harness.state.migrations import upgrade


def read_manifest(path: Path) -> tuple[Path, dict[str, Any]]:
    """`path` is a post-mortem folder, or the run folder around one. Also gives that folder."""
    folder = path / "postmortem" if (path / "postmortem").is_dir() else path
    file = folder / "bundle.json"
    try:
        return folder, upgrade("bundle", file, files.read_json(file))
    except OSError:
        raise InputError(f"{path} holds no post-mortem. Give a failed run's folder.") from None
