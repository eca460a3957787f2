from pathlib import Path

import pytest

from harness import InputError
from harness.data.tables import read_table

CLEAN = "path,labels\n007.png,café\nb c.png,NA\n"


def read(content, name="table.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.need(["path"]), row.get(["labels"])) for row in read_table(Path(name), ["path"])]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("path,labels", '"Path","LABELS"'),
        "My photos\n\n" + CLEAN + ",\n\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(content):
    assert read(content) == [("007.png", "café"), ("b c.png", "NA")]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.encode("cp1252"), "t.csv", "line 2: not UTF-8"),
        ("a.png,cat\n", "t.csv", "has no header"),
        ("path,labels\na.png,cat,dog\n", "t.csv", "line 2: more cells"),
        ('path,labels\na.png,"cat\nb.png,dog\n', "t.csv", "Check the quotes"),
        ('{"path": "a"}\n\n{"path": \n', "t.jsonl", "line 3: not valid JSONL"),
        ('{"file": "a"}\n', "t.jsonl", "line 1: no text under any of: path"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)
