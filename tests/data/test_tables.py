import random
from pathlib import Path

import pytest

from harness import InputError
from harness.data.lines import MAX_LINE_CHARACTERS, read_lines
from harness.data.numbers import decimal_mark, to_number
from harness.data.tables import read_table

CLEAN = "path,labels\n007.png,café\nb c.png,NA\n"
WESTERN = [
    *("café à la crème", "Größe über", "ação", "hyvää päivää", "þú ert", "señor ¿qué?", "ÉTÉ"),
    *("É", "œuvre €5", "£5 ± 2°", "½ µm²", "“x” y…", "plain"),
]
OTHER_SCRIPTS = [
    *("привет мир", "καλημέρα", "你好 世界", "こんにちは カタカナ", "안녕하세요", "مرحبا", "שלום"),
    *("नमस्ते दुनिया", "สวัสดี", "Tiếng Việt", "był żółty", "ሰላም", "😀 😊 👍", "\ufffd"),
    "coding=cp1252 é",  # Text in a table declares nothing.
]


def read(content, name="table.csv", encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_table(Path(name), ("path",), encoding)
    return [(row.text(("path",)), row.text(("labels",))) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_overrides_the_named_encoding(encoding):
    assert read(f"\ufeff{CLEAN}".encode(encoding), encoding="cp1251") == read(CLEAN)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_valid_text_in_any_script_is_never_misread_or_refused(encoding):
    rng, path = random.Random(0), Path("table")
    for text in WESTERN + OTHER_SCRIPTS * (encoding != "cp1252"):
        for rows in (1, 3, 40, 2000):
            form = rng.choice(["{0}.png,{1}", "{1}\t{0}.wav", '{{"audio": "{0}", "text": "{1}"}}'])
            cells = (" ".join(rng.choices(text.split(), k=rng.randint(1, 3))) for _ in range(rows))
            table = "\n".join(form.format(*row) for row in enumerate(cells))
            path.write_text(table, encoding, newline=rng.choice(["\n", "\r\n", "\r"]))
            assert "".join(read_lines(path, "cp1252" if encoding == "cp1252" else None)) == table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("un café", "cp1252"), ("привет", "cp1251"), ("był żółty", "cp1250"), ("你好", "gbk")],
)
def test_no_code_page_is_guessed_and_the_error_has_the_setting(text, encoding):
    table = f"path,labels\na.png,plain\nb.png,{text}\n".encode(encoding)
    with pytest.raises(InputError, match=rf"line 3: not utf-8 text.*data.encoding=.*{encoding}"):
        read(table)
    assert read(table, encoding=encoding)[1] == ("b.png", text)


@pytest.mark.parametrize("rows", [1, 5000])
def test_one_line_in_another_encoding_is_refused_with_its_number(rows):
    table = ("path,labels\n" + "a.png,café\n" * rows).encode() + "b.png,café\n".encode("cp1252")
    with pytest.raises(InputError, match=f"line {rows + 2}: not utf-8 text"):
        read(table)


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
        ("path,labels\na.png,こんにちは、\n".encode("shift_jis"), "line 2: .*data.encoding"),
        (random.Random(0).randbytes(10**5), r"line \d+: .*data.encoding"),
        (CLEAN.encode("utf-16-le"), "line .: .*data.encoding=utf-16-le"),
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


@pytest.mark.parametrize(
    ("others", "cell", "number"),
    [
        ([], "1,250", None),
        (["2,5", "3.5"], "1,250", None),
        (["2,5"], "1,250", 1.25),
        (["0,500"], "1,250", 1.25),
        (["2.5"], "1,250", 1250),
        (["1,000,000"], "1,250", 1250),
        (["2,5"], "1.250", 1250),
        ([], "1.250", 1.25),
        ([], "1.2.3", None),
    ],
)
def test_a_mark_before_three_digits_is_read_as_the_other_numbers_show(others, cell, number):
    assert to_number(cell, decimal_mark([cell, *others])) == number


def test_the_limit_on_a_line_counts_characters():
    Path("t.txt").write_text("語" * MAX_LINE_CHARACTERS + "\n", encoding="utf-8")
    assert len(next(read_lines(Path("t.txt")))) == MAX_LINE_CHARACTERS + 1
    Path("t.txt").write_text("語" * (MAX_LINE_CHARACTERS + 1) + "\n", encoding="utf-8")
    with pytest.raises(InputError, match="longer than 1,000,000 characters"):
        next(read_lines(Path("t.txt")))
