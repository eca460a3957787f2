"""A command line as people type it, put into a form that Hydra accepts."""

import os

from hydra.core.override_parser.types import Quote, QuotedString

FLAGS_WITH_A_VALUE = (
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-dir",
    "-cd",
    "--config-name",
    "-cn",
)
DATA_PATHS = ("train", "valid", "exclude", "root", "cache_dir")
PATH_KEYS = (
    *(f"data.{key}" for key in DATA_PATHS),
    *("init_from", "model.name", "hydra.run.dir", "hydra.sweep.dir"),
)
TEXT_KEYS = (
    "data.group_pattern",
    "data.label_separator",
    "data.columns.",
    "recipe.text.characters",
)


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


def quote_paths(arguments: list[str]) -> list[str]:
    """Quote paths and patterns: Hydra's grammar rejects a bare `~`, accent or bracket."""
    sweep = is_sweep(arguments)
    quoted = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        literal = key in PATH_KEYS or key.startswith(TEXT_KEYS)
        if literal and value not in ("", "null") and value[0] not in "'\"":
            paths = map(
                os.path.expanduser, value.split(",") if sweep and key in PATH_KEYS else [value]
            )
            value = ",".join(QuotedString(path, Quote.single).with_quotes() for path in paths)
            argument = f"{key}={value}"
        quoted.append(argument)
    return quoted
