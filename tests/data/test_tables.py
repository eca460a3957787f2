from pathlib import Path

import pytest

from harness import InputError
from harness.data.tables import read_table, to_number

CLEAN = "path,labels\n007.png,café\nb c.png,NA\n"


def read(content, name="table.csv", encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_table(Path(name), ("path",), encoding)
    return [(row.text(("path",)), row.text(("labels",))) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        "sep=;\n" + CLEAN.replace(",", ";"),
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


def test_another_code_page_is_read_when_it_is_named():
    russian = "path,labels\na.png,привет\n".encode("cp1251")
    assert read(russian, encoding="cp1251") == [("a.png", "привет")]


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_an_unpaired_quote_swallows_no_row(delimiter):
    texts = ['"Open', "plain", 'closed."', '"Yes" she said', 'a 5" nail', '"last']
    lines = [f"{n}.mp3{delimiter}{text}\n" for n, text in enumerate(texts)]
    assert [text for _, text in read(f"path{delimiter}labels\n" + "".join(lines))] == texts


def test_a_quoted_cell_may_hold_separators_quotes_and_line_breaks():
    table = 'path,labels\na.png,"one, ""two""\n\nthree, four"\nb.png,x\npath,labels\nc.png,y\n'
    assert read(table) == [("a.png", 'one, "two"\n\nthree, four'), ("b.png", "x"), ("c.png", "y")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "path,labels\n\na.png,cat,dog\nb.png,1.50\n"),
        ("t.jsonl", '\n\n{"path": \n{" Path ": "b.png", "labels": 1.50}'),
    ],
)
def test_a_broken_row_carries_its_problem_and_spoils_no_other(name, content):
    Path(name).write_text(content)
    broken, whole = read_table(Path(name), ("path",))
    assert (broken.line, bool(broken.problem)) == (3, True)
    assert (whole.text(("path",)), whole.text(("labels",)), whole.problem) == ("b.png", "1.50", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,labels\na.png,привет\n".encode("cp1251"), "line 2: .*data.encoding"),
        ("path,labels\na.png,był tu żółty\n".encode("cp1250"), "line 2: .*data.encoding"),
        (CLEAN.encode("utf-16-le"), "line 1: .*data.encoding"),
        ("a.png,cat\n", "has no header"),
        ("path,Path\na,b\n", "same name"),
        ("path,labels\na.png," + "x" * 10**6, "line 2: longer than"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("cell", ["1200.75", "1200,75", "1,200.75", "1.200,75", "1\u00a0200,75"])
def test_a_number_as_spreadsheets_write_it(cell):
    assert to_number(cell) == 1200.75
