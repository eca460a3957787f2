"""Fill a template. All text passes through `_as_text`, and is then escaped."""

import base64
import hashlib
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from harness import __version__
from harness.errors import InputError
from harness.process.output import plural, printable
from harness.process.secrets import hider

TEMPLATES = Path(__file__).with_name("templates")
MAX_BYTES = 10_000_000
LONGEST_TEXT = 3000
# The page is rendered with each of these shares of its lists and texts in turn, until it fits into
# MAX_BYTES. That keeps it small enough to send to someone.
SHARES = 1, 1 / 2, 1 / 8, 1 / 100


def render(template: str, **context: Any) -> str:
    script = Markup((TEMPLATES / "page.js").read_text("utf-8"))
    context |= {
        "style": Markup((TEMPLATES / "page.css").read_text("utf-8")),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "written": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "version": __version__,
        "hide": hider(),
    }
    for share in SHARES:
        pieces, size = [], 0
        for piece in _environment().get_template(template).generate(context, share=share):
            pieces.append(piece)
            if (size := size + len(piece.encode(errors="backslashreplace"))) >= MAX_BYTES:
                break
        else:
            return "".join(pieces)
    raise InputError(f"The page would take over {MAX_BYTES // 10**6} MB. Check the run's files.")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"fitting": _fitting, "prose": _prose, "plural": plural}
    environment.filters["thousands"] = "{:,}".format
    return environment


@jinja2.pass_context
def _as_text(context: Any, value: Any) -> str:
    if isinstance(value, Markup):
        return value
    text, most = str(value), max(200, int(LONGEST_TEXT * context["share"]))
    shown = printable(context["hide"](text[: 2 * most]))
    return shown if len(text) <= most else f"{shown[:most]}… (cut short)"


@jinja2.pass_context
def _fitting(context: Any, items: Any, most: int | None = None) -> list[Any]:
    """The first items of a list."""
    listed = list(items)[:most]
    return listed[: max(1, int(len(listed) * context["share"]))]


@jinja2.pass_context
def _prose(context: Any, text: str) -> Markup:
    """Our sentences mark code with backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(_as_text(context, text)))))
