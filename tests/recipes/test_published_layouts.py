"""Tables and files as corpora are really published: each is read rightly, or its doubt is named."""

import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from harness.recipes.ctc_speech.audio import read_audio
from harness.recipes.ctc_speech.clip import Clip
from harness.recipes.vision.decoding import as_displayed
from PIL import Image

from harness import BadSample, InputError
from harness.cli import main
from tests.helpers import TINY_SPEECH, TINY_VISION, built, class_folders, clip

TEXTS = ["one two", "red door", "go left", "stop now"]


def table(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(rows) + "\n")


def speech(path, *options):
    return built(*TINY_SPEECH, f"data.train={path}", f"data.valid={path}", *options)[0]


def images(path, *options, recipe="vision"):
    sources = f"data.train={path}", f"data.valid={path}"
    return built(f"recipe={recipe}", *TINY_VISION, *sources, *options)[0]


def labels(samples):
    return [samples.label(index) for index in range(len(samples))]


@pytest.fixture
def wavs():
    for i in range(4):
        clip(f"corpus/wavs/A-{i}.{'flac' if i == 3 else 'wav'}", seconds=3)


@pytest.fixture
def scans():
    Path("corpus/train").mkdir(parents=True)
    for i in range(6):
        Image.new("L", (12, 12), 40 * i).save(f"corpus/train/{i}.png")


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        (None, 'A-{i}|"{title}," |{text}', ()),
        (None, "A-{i}\t{text}", ()),
        (None, "7,{text},A-{i}", ()),
        (None, "A-{i}|Ann|{text}", ("data.columns.text=3",)),
        ("utt_id,text", "A-{i},{text}", ()),
    ],
)
def test_a_table_of_ids_with_or_without_a_header(wavs, header, row, options):
    rows = [row.format(i=i, text=text, title=text.title()) for i, text in enumerate(TEXTS)]
    table("corpus/metadata.csv", [header, *rows] if header else rows)
    samples = speech("corpus/metadata.csv", *options).train
    assert (labels(samples), samples.seconds.tolist()) == (TEXTS, [3] * 4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["A-0|Ann|one", "A-1|Ben|two"], r"data.columns.text \(1: 'A-0', 2: 'Ann'"),
        (["clip,words", "A-0,one"], "Choose one of clip, words with data.columns.text"),
        (["path,text", "wavs/A-0.wav,", "wavs/A-1.wav, "], "no usable transcript"),
        (["path;start;end;text", "wavs/A-0.wav;1,250;2,750;one"], "line 2: the comma in 1,250"),
    ],
)
def test_a_doubt_about_a_manifest_is_named(wavs, rows, message):
    table("corpus/list.csv", rows)
    with pytest.raises(InputError, match=message):
        speech("corpus/list.csv")


@pytest.mark.parametrize(("end", "options"), [("2,75", ()), ("2,750", ("data.decimal=comma",))])
def test_a_decimal_comma_before_three_digits(wavs, end, options):
    table("corpus/list.csv", ["path;start;end;text", f"wavs/A-0.wav;1,250;{end};one"])
    assert speech("corpus/list.csv", *options).train.seconds.tolist() == [1.5]


def test_a_wav_file_whose_size_was_never_written():
    clip("a.wav", seconds=2)
    whole, raw = read_audio(Clip("", "a.wav"), 16000), bytearray(Path("a.wav").read_bytes())
    struct.pack_into("<I", raw, start := raw.index(b"data") + 4, 0)
    Path("a.wav").write_bytes(raw)
    assert read_audio(Clip("", "a.wav"), 16000).equal(whole)
    Path("a.wav").write_bytes(raw[: start + 4] + b"LIST\4\0\0\0INFO")
    with pytest.raises(BadSample, match="empty"):
        read_audio(Clip("", "a.wav"), 16000)


def test_an_inverted_channel_does_not_cancel_the_speech():
    wave, noise = np.sin(np.arange(16000) / 5) / 2, np.random.default_rng(0).normal(0, 1e-3, 16000)
    soundfile.write("inverted.wav", np.stack([wave, noise - wave], 1), 16000)
    soundfile.write("one-sided.wav", np.stack([wave, noise], 1), 16000)
    assert read_audio(Clip("", "inverted.wav"), 16000).max() == pytest.approx(0.5, abs=0.01)
    assert read_audio(Clip("", "one-sided.wav"), 16000).max() == pytest.approx(0.25, abs=0.01)
    table("list.csv", ["path,text", "inverted.wav,a", "one-sided.wav,b"])
    assert "Of 2 clips, 1 will be read from one channel" in speech("list.csv").description


@pytest.mark.parametrize("header", [["id,label"], []])
def test_images_by_their_ids(scans, header):
    table("corpus/train.csv", [*header, *(f"{i},{'ab'[i % 2]}" for i in range(6))])
    samples = images("corpus/train.csv").train
    assert labels(samples) == ["a", "b"] * 3
    assert samples.pixels(2).max() == 80


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["data.unsure=positive"], ["Edema", "Lung Lesion", "Edema; Lung Lesion", ""]),
        (
            ["data.unsure=negative", "data.blank=positive"],
            ["Edema", "Lung Lesion", "Lung Lesion", "Edema"],
        ),
        (["data.unsure=leave_out", "data.blank=leave_out"], ["Edema", "Lung Lesion"]),
    ],
)
def test_label_columns_among_others(scans, options, expected):
    marks = "1.0,0.0", "0.0,1.0", "-1.0,1.0", ",0.0"
    rows = (f"train/{i}.png,F,{30 + i},{mark}" for i, mark in enumerate(marks))
    table("corpus/list.csv", ["Path,Sex,Age,Edema,Lung Lesion", *rows])
    with pytest.raises(InputError, match=r"data\.unsure") as caught:
        images("corpus/list.csv", recipe="vision_multilabel")
    advised = str(caught.value).split("set '")[1].split("'.")[0]
    corpus = images("corpus/list.csv", advised, *options, recipe="vision_multilabel")
    assert labels(corpus.train) == expected


def test_labels_that_look_alike_are_named(scans, capsys):
    names = "cat", "cat", "Cat", "cat.", "\uff43at", "dog"
    table("corpus/list.csv", ["path,label", *(f"train/{i}.png,{n}" for i, n in enumerate(names))])
    description = images("corpus/list.csv").description
    assert all(f"{name!r} and 'cat'" in description for name in names[2:5])
    sources = "data.train=corpus/list.csv", "data.valid=corpus/list.csv"
    assert main(["check", "recipe=vision", *TINY_VISION, *sources, "heal.skip_checks=[all]"]) == 1
    assert "line 4: train/2.png: its label 'Cat' is a class apart" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ends", "given", "shown"),
    [
        ((0, 3.2), None, (0, 255)),
        ((-1, 1), None, (0, 255)),
        ((300, 4000), None, (0, 255)),
        ((0.2, 0.4), None, (51, 102)),
        ((50, 100), None, (50, 100)),
        ((-500, 1000), (-1000, 1000), (64, 255)),
    ],
)
def test_a_float_image_is_neither_dark_nor_clipped(ends, given, shown):
    image = as_displayed(Image.fromarray(np.array([ends], np.float32)), given)
    assert tuple(np.asarray(image)[0, :, 0]) == shown


def test_a_stretched_image_is_mentioned_until_a_range_is_given():
    for name in "ab":
        Path("scans", name).mkdir(parents=True)
        Image.fromarray(np.float32([[-2, 3]] * 2)).save(f"scans/{name}/0.tif")
    assert "values from -2 to 3" in images("scans").description
    corpus = images("scans", "recipe.images.range=[-2,8]")
    assert "values from" not in corpus.description
    assert corpus.train.pixels(0).mean() == pytest.approx(64, abs=5)  # Of 0 and 128.


def test_an_image_is_known_by_its_content():
    class_folders("photos", 1)
    for name in "bare", "a.jpg_large", "b.txt":
        Image.new("RGB", (9, 9)).save(f"photos/red/{name}", "PNG")
    Path("photos/red/notes.txt").write_text("Taken at noon.\n")
    ids = [name for name, _ in images("photos").train.listing()]
    assert ids == ["blue/0.JPG", "red/0.JPG", "red/a.jpg_large", "red/b.txt", "red/bare"]


def test_a_stray_quote_swallows_no_row_in_a_table_that_begins_with_ids():
    texts = ['"he said', "and then", 'goodbye"', "the end"]
    rows = [
        f"{n}\t{clip(f'{n}.wav', seconds=2)['audio_filepath']}\t{t}" for n, t in enumerate(texts)
    ]
    table("a.tsv", ["id\tpath\ttext", *rows])
    assert labels(speech("a.tsv").train) == texts


@pytest.mark.parametrize("rows", [["filename,label", "train/red/0.JPG,x"], ["source,terms", "a,b"]])
def test_a_metadata_table_does_not_override_split_folders(rows):
    class_folders("photos/train", 3)
    table("photos/metadata.csv", rows)
    assert images("photos").labels["classes"] == ["blue", "red"]


def test_a_metadata_table_beside_folders_is_read_or_mentioned(caplog):
    class_folders("photos", 1)
    table("photos/metadata.csv", ["file_name,cat,dog", "red/0.JPG,1,0", "blue/0.JPG,0,1"])
    assert images("photos").labels["classes"] == ["cat", "dog"]
    table("photos/metadata.csv", ["file_name,breed", "red/0.JPG,pug", "blue/0.JPG,lab"])
    assert images("photos").labels["classes"] == ["blue", "red"]
    assert "set data.columns.label" in caplog.text
    assert images("photos", "data.columns.label=breed").labels["classes"] == ["lab", "pug"]
