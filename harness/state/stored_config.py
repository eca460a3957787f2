"""config.yaml. Its first line holds a checksum, since most damage leaves valid YAML."""

import re
import zlib
from pathlib import Path
from typing import Any

import yaml

from harness.state import files

SEAL = "# Checksum {:08x}. If you edit this file, remove this line.\n"
OPTIONAL = "_optional_"  # In `model`: the settings that are passed on only if the model takes them.


def write(path: Path, config: dict[str, Any]) -> None:
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    files.write_text(path, SEAL.format(zlib.crc32(text.encode())) + text)


def read(path: Path) -> tuple[dict[str, Any] | None, bool]:
    """The config unless it is plainly damaged, and whether a checksum vouches for it."""
    try:
        content = path.read_bytes()
        config = yaml.safe_load(content)
    except (OSError, ValueError, yaml.YAMLError):
        return None, False
    first, _, rest = content.partition(b"\n")
    seal = re.match(rb"# Checksum (\w+)", first)
    is_altered = seal and seal[1] != b"%08x" % zlib.crc32(rest)
    is_usable = isinstance(config, dict) and isinstance(config.get("format"), int)
    return (config, bool(seal)) if is_usable and not is_altered else (None, False)


def has_the_keys(config: Any, of: Any) -> bool:
    if not isinstance(of, dict):
        return True
    return isinstance(config, dict) and all(
        key in config and has_the_keys(config[key], value) for key, value in of.items()
    )
