"""The stored runs say nothing about the machine that wrote them."""

import re
import zipfile

from tests.released.scenarios import V1
from tests.released.scenarios_v2 import V2

# The usual top folders of Linux, macOS and Windows. Paths in the fixtures start with /runs,
# /release or /program instead.
MACHINE = re.compile(
    rb"/(home|Users|root|tmp|var|private|work|opt|usr|mnt|srv)/|\\Users\\|site-packages|\.venv"
)
ABSOLUTE_PATH = re.compile(r"""(?<![^\s"'(=])/([\w.-]+)/""")
FILES = [path for folder in (V1, V2) for path in folder.rglob("*") if path.is_file()]


def contents(path):
    yield path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())


def test_no_file_holds_a_machines_path():
    assert [path for path in FILES if any(map(MACHINE.search, contents(path)))] == []


def test_every_absolute_path_in_text_is_a_neutral_one():
    texts = [p for p in FILES if p.suffix in (".json", ".jsonl", ".yaml", ".md", ".csv", ".txt")]
    tops = {top for path in texts for top in ABSOLUTE_PATH.findall(path.read_text("utf-8"))}
    assert tops == {"runs", "release", "program"}


def test_no_event_file_is_named_after_a_machine():
    names = [path.name for path in FILES if "tfevents" in path.name]
    assert {re.sub(r"\d+|\.hparams$", "", name) for name in names} == {
        "events.out.tfevents..host.."
    }
