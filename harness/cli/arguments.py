"""A command line as people type it, put into a form that Hydra accepts."""

import itertools
import os
import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

FLAGS_WITH_A_VALUE = (
    *("--cfg", "-c", "--package", "-p"),
    *("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"),
)
DATA_PATHS = ("train", "valid", "exclude", "root", "cache_dir")
AUGMENT_PATHS = ("noise", "reverb")
PATH_KEYS = (
    *(f"data.{key}" for key in DATA_PATHS),
    *(f"recipe.augment.{key}" for key in AUGMENT_PATHS),
    *("init_from", "model.name", "hydra.run.dir", "hydra.sweep.dir"),
)
LIST_KEYS = ("data.train", "data.valid", "data.columns.labels")
TEXT_KEYS = (
    "data.group_pattern",
    "data.label_files",
    "data.label_separator",
    "data.columns.",
    "recipe.text.characters",
)


def literal(value: Any) -> Any:
    """With each `${` escaped, so that OmegaConf gives the text back and evaluates nothing."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def is_sweep(arguments: list[str]) -> bool:
    searches = any(a.startswith("search=") and a != "search=null" for a in arguments)
    return searches or "-m" in arguments or "--multirun" in arguments


def flags_first(arguments: list[str]) -> list[str]:
    """Hydra refuses overrides on both sides of a flag."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_flag = argument.startswith("-") or before in FLAGS_WITH_A_VALUE
        (flags if is_flag else overrides).append(argument)
    if {"-i", "--info", "-sc", "--shell-completion"} & set(flags):  # Their value is optional.
        return arguments
    return flags + overrides


def unquoted_patterns(arguments: list[str]) -> list[str]:
    """The keys that stand twice in a row, as after a shell has expanded `key=a-{0..9}.tar`."""
    keys = itertools.pairwise(argument.partition("=")[0] for argument in arguments)
    return sorted({key for key, after in keys if key == after and key in LIST_KEYS})


def quote_paths(arguments: list[str]) -> list[str]:
    """Quote paths and patterns: Hydra's grammar rejects a bare `~`, accent or bracket."""
    sweep = is_sweep(arguments)
    quoted = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        is_text = key in PATH_KEYS or key.startswith(TEXT_KEYS)
        if is_text and value not in ("", "null") and value[0] not in "'\"":
            choices = _split(value) if sweep and key in (*PATH_KEYS, *LIST_KEYS) else [value]
            argument = f"{key}={','.join(_quoted(read_value(key, each)) for each in choices)}"
        quoted.append(argument)
    return quoted


def read_value(key: str, text: str) -> str | list[str]:
    """A path or a name as it was typed, or a list of them."""
    if key in LIST_KEYS and text[:1] + text[-1:] == "[]" and not os.path.exists(text):
        items = (item.strip().strip("'\"") for item in _split(text[1:-1]))
        return [os.path.expanduser(item) for item in items if item]
    return os.path.expanduser(text) if key in PATH_KEYS else text


def _split(text: str) -> list[str]:
    """At the commas that are not inside brackets, braces or quotes."""
    return re.findall(r"""(?:\[[^]]*]|\{[^}]*}|"[^"]*"|(?<![^,])'[^']*'|[^,])+""", text)


def _quoted(value: str | list[str]) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_quoted, value))}]"
    # If a file or folder really has `${` in its name, escape it so that OmegaConf does not
    # interpolate it. Only the path up to that name has to exist.
    if (named := re.match(r".*\$\{[^/]*", value)) and os.path.lexists(named[0]):
        value = literal(value)
    return QuotedString(value, Quote.single).with_quotes()
