"""Keep tokens and passwords out of what a run stores about itself, and out of what it sends."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

HIDDEN = "[hidden]"
SHORTEST = 8  # A shorter value of a variable, such as `true`, would also hide ordinary words.

_OF_A_VOCABULARY = "".join(
    f"(?<!{name}[_-])" for name in ("pad", "unk", "bos", "eos", "cls", "sep", "mask", "blank")
)
_NAME = (
    rf"(?:(?:api|access|private|secret|wandb|license)[_-]?key|secret|passw(?:or)?d|passphrase"
    rf"|credentials?|authorization|(?<![a-z])(?:auth|pass|pwd)|{_OF_A_VOCABULARY}token)"
)
_IN_A_QUERY = r"[?&](?:sig|key|[\w-]{0,12}signature)"
_ENDS_IN_A_NAME = re.compile(rf"(?i){_NAME}$")
_IN_TEXT = re.compile(
    rf"""(?i:(?P<lead>(?:{_NAME}|{_IN_A_QUERY})(?:=|["']: ?)["']?|bearer ))"""
    r"""[^\s&"',)]+"""
    r"|(?<=://)[^\s/@:]{0,200}(?::[^\s@]{1,200})?(?=@)"  # The user and the password in an address.
    r"|(?<![\w/.-])(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|(?:sk-|wandb_v1_)[\w-]{20,})"
)


def hider() -> Callable[[str], str]:
    """A function that hides the secrets in a text, among them those of the environment.

    A variable such as PWD, or one that names a file of credentials, holds only a path.
    """
    values = [
        value
        for name, value in os.environ.items()
        if _is_secret(name, value) and len(value) >= SHORTEST and not os.path.exists(value)
    ]

    def hide(text: str) -> str:
        for value in values:
            text = text.replace(value, HIDDEN)
        return _IN_TEXT.sub(lambda match: (match["lead"] or "") + HIDDEN, text)

    return hide


def _is_secret(name: str, value: str) -> bool:
    """Whether a setting or variable with this name and value holds a secret.

    A name that merely ends in "key" may be harmless, as `label_key` is. It counts only if its value
    is long and contains a digit.
    """
    is_a_key = name.lower().endswith("key") and len(value) > 12 and re.search(r"\d", value)
    return bool(is_a_key or _ENDS_IN_A_NAME.search(name))


def without_secrets(values: Any) -> Any:
    """A copy of plain data. The value of a key such as `hub_token` is hidden whole."""
    hide = hider()

    def clean(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: clean(inner, str(name)) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [clean(inner, key) for inner in value]
        if isinstance(value, str):
            return HIDDEN if _is_secret(key, value) else hide(value)
        return value

    return clean(values, "")


def command_without_secrets(words: Sequence[str]) -> list[str]:
    """Both `--api-key=VALUE` and `--api-key VALUE` lose their value."""
    hide, cleaned = hider(), []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if "=" not in before and _is_secret(before, word) and not word.startswith("--"):
            word = HIDDEN
        elif equals and _is_secret(name, value) and " " not in name:
            word = f"{name}={HIDDEN}"
        cleaned.append(hide(word))
    return cleaned
