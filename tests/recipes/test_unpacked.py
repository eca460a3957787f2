"""Folders whose labels lie beside the media: each is read rightly, or its doubt is named."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
from harness.recipes.ctc_speech.text import TextConfig
from scipy.io import savemat

from harness import InputError
from harness.cli import main
from tests.helpers import TINY_SPEECH, TINY_VISION, built, class_folders, clip, summary_of, train
from tests.recipes import layouts
from tests.recipes.layouts import add, picture, records

VISION = ["recipe=vision", *TINY_VISION]
TEXTS = ["one two", "red door", "go left", "stop, now", "a cup", "my hat"]
normalise = TextConfig().normalise


def labels(samples):
    return [samples.label(index) for index in range(len(samples))]


def by_id(*options, path="c"):
    """Of the training and the validation samples."""
    corpus = built(*options, f"data.train={path}")[0]
    return dict(corpus.train.listing()), dict(corpus.valid.listing())


def everything(*options, path="c"):
    first, second = by_id(*options, path=path)
    return first | second


def advice(*options, path="c"):
    with pytest.raises(InputError) as caught:
        by_id(*options, path=path)
    return str(caught.value), re.findall(r"'(data\.\S+=\S+)'", str(caught.value))


def clips(pattern, count=6):
    for n in range(count):
        clip(f"c/{pattern.format(n=n, half=n % 2)}", seconds=1)


def pictures(pattern, count=12):
    """Returns each one's class."""
    names = {pattern.format(n=n): "abc"[layouts.CLASSES[n]] for n in range(count)}
    for n, name in enumerate(names):
        picture(Path("c", name), n)
    return names


def unpacked(build):
    (root := Path("downloads/new").absolute()).mkdir(parents=True)
    return build(root)


@pytest.mark.parametrize("name", [name for name in layouts.SPEECH if name != "ami"])
def test_public_speech_layouts(name):
    truth, options = unpacked(layouts.SPEECH[name]), [*TINY_SPEECH]
    if name == "wsj":  # It has both what was to be read and what was said.
        options += advice(*options, path=truth.folder)[1][:1]
    corpus = built(*options, f"data.train={truth.folder}")[0]
    found = [labels(corpus.train), labels(corpus.valid)]
    found = found if truth.valid else [found[0] + found[1], []]
    assert list(map(sorted, found)) == [sorted(map(normalise, own or ())) for own in truth[1:3]]
    for samples in corpus.train, corpus.valid:
        for index in range(len(samples)):
            assert samples.waveform(index).std() > 0.15  # Each is one whole tone, on its channel.
            if truth.by_file:
                assert samples.label(index) == normalise(truth.by_file[samples.file(index)])


def test_transcripts_in_a_form_that_we_do_not_read_are_named():
    message, _ = advice(*TINY_SPEECH, path=unpacked(layouts.ami).folder)
    assert "words.xml" in message
    assert "Lhotse" in message


@pytest.mark.parametrize("name", layouts.IMAGES)
def test_public_image_layouts(name):
    truth = unpacked(layouts.IMAGES[name])
    corpus = built(*VISION, f"data.train={truth.folder}")[0]
    pairs = set()
    for samples, wanted in (corpus.train, truth.train), (corpus.valid, truth.valid):
        assert sorted(Counter(labels(samples)).values()) == sorted(Counter(wanted).values())
        for index, label in enumerate(labels(samples)):
            pixels = samples.pixels(index)
            colour = pixels.mean((1, 2)).argmax() if name != "mnist" else pixels.mean() // 40
            pairs.add((label, truth.by_file[samples.file(index)] if truth.by_file else colour))
    assert len(pairs) == len(dict(pairs)) == len({right for _, right in pairs}) == 3


@pytest.mark.one_in(10)
@pytest.mark.parametrize("name", sorted({*layouts.SPEECH, *layouts.IMAGES} - {"ami", "wsj"}))
def test_a_public_layout_trains_as_it_lies(name):
    truth = unpacked((layouts.SPEECH | layouts.IMAGES)[name])
    options = VISION if name in layouts.IMAGES else TINY_SPEECH
    summary = train(*options, f"data.train={truth.folder}", "trainer.max_steps=2")
    assert (summary["status"], summary["quarantined"]) == ("completed", 0)


@pytest.mark.parametrize(
    ("audio", "file", "line"),
    [
        ("wav/p{half}/p{half}_{n}_mic1.flac", "txt/p{half}/p{half}_{n}.txt", "{text}"),
        ("u{n}.wav", "u{n}.lab", "u{n} {text}"),
        ("a/u{n}.wav", "text", "u{n} {text}"),
        ("wav/u{n}.wav", "etc/txt.done.data", '( u{n} "{text}" )'),
        ("wav/s{half}/u{n}.wav", "etc/all.transcription", "<s> {text} </s> (u{n})"),
        ("deep/er/take {n}.wav", "notes.txt", "take {n}.wav {text}"),
    ],
)
def test_transcripts_beside_the_clips(audio, file, line):
    clips(audio)
    add(Path("c/README.txt"), "Six clips, of two speakers.")
    for n, text in enumerate(TEXTS):
        add(Path("c", file.format(n=n, half=n % 2)), line.format(n=n, text=text))
    expected = {audio.format(n=n, half=n % 2): normalise(text) for n, text in enumerate(TEXTS)}
    assert everything(*TINY_SPEECH) == expected


def test_segments_in_one_json_document_keep_their_own_splits():
    clip("c/audio/talk.wav", seconds=8)
    segments = [
        {"begin_time": n, "end_time": n + 1, "text": text, "subsets": [["L"], ["DEV"], []][n % 3]}
        for n, text in enumerate(TEXTS)
    ]
    talk = {"path": "audio/talk.wav", "duration": 8, "segments": segments}
    Path("c/all.json").write_text(json.dumps({"audios": [talk]}, indent=1))
    corpus = built(*TINY_SPEECH, "data.train=c")[0]
    assert (labels(corpus.train), labels(corpus.valid)) == (
        ["one two", "stop, now"],
        ["red door", "a cup"],
    )
    assert corpus.train.seconds.tolist() == [1, 1]


def test_each_side_of_a_call_is_read_from_its_own_channel():
    Path("c").mkdir()
    soundfile.write("c/call.wav", np.outer(np.sin(np.arange(48000)), [0.1, 0.5]), 16000)
    add(Path("c/call.stm"), "call A ann 0 1 <o,f0> one(2) two", "call B bob 0 1 red")
    corpus = built(*TINY_SPEECH, "data.train=c", "data.valid=c")[0]
    assert list(corpus.train.listing()) == [("call.wav:1", "one two"), ("call.wav:2", "red")]
    assert [round(float(corpus.train.waveform(n).max()), 1) for n in (0, 1)] == [0.1, 0.5]


def test_a_part_of_a_corpus_is_told_where_its_transcripts_are():
    clips("wav/test/u{n}.wav")
    add(Path("c/transcript/all.txt"), *(f"u{n} {text}" for n, text in enumerate(TEXTS)))
    _, overrides = advice(*TINY_SPEECH, path="c/wav/test")
    assert len(everything(*TINY_SPEECH, *overrides, path="c/wav/test")) == 6
    assert len(everything(*TINY_SPEECH, path="c/transcript/all.txt")) == 6


def test_folders_are_transcripts_only_on_request():
    clips("{half}/u{n}.wav")
    clip("c/_noise/hum.wav")
    add(Path("c/validation_list.txt"), "0/u0.wav", "1/u1.wav")
    assert "data.columns.text=folder" in advice(*TINY_SPEECH)[0]
    trained, held = by_id(*TINY_SPEECH, "data.columns.text=folder")
    assert (len(trained), held) == (4, {"0/u0.wav": "0", "1/u1.wav": "1"})


def test_small_files_with_a_line_for_each_notation_are_asked_about():
    clips("u{n}.wav")
    for n, text in enumerate(TEXTS):
        add(Path(f"c/u{n}.wav.trn"), text, " ".join(text))
    assert "data.columns.text=1" in advice(*TINY_SPEECH)[0]
    assert everything(*TINY_SPEECH, "data.columns.text=1")["u1.wav"] == "red door"


def test_what_is_left_out_is_counted_and_another_encoding_is_named(caplog):
    clips("u{n}.wav")
    lines = [f"u{n + 1} {text}" for n, text in enumerate(TEXTS)]
    add(Path("c/prompts.txt"), *lines)
    assert len(everything(*TINY_SPEECH)) == 5
    assert "lack of a label: 1 file, such as u0.wav" in caplog.text
    assert "lack of a file: 1 row, such as prompts.txt, line 6" in caplog.text
    Path("c/prompts.txt").write_text("\n".join(lines).replace("a", "\u00e4"), "cp1252")
    assert "prompts.txt, line 5: not utf-8" in advice(*TINY_SPEECH)[0]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels/x{n}.txt", "{label} 0.5 0.5 0.1 0.1"),
        ("images/x{n}.json", '{{"label": "{label}"}}'),
        ("Annotations/x{n}.xml", "<annotation><object><name>{label}</name></object></annotation>"),
        ("meta/list.txt", "x{n} {label}"),
        ("meta/list.txt", "x{n} {label} {coarse} 1"),
        ("truth.csv", "x{n}.png,{label}"),
    ],
)
def test_labels_beside_the_images(file, text):
    expected = pictures("images/x{n}.png")
    pictures("annotations/trimaps/x{n}.png")
    for n, label in enumerate(expected.values()):
        add(Path("c", file.format(n=n)), text.format(n=n, label=label, coarse=int(label > "a")))
    assert everything(*VISION) == expected


def test_folders_that_are_parts_are_not_taken_for_classes():
    expected = pictures("images_part_1/x{n}.png") | pictures("images_part_2/y{n}.png")
    rows = (
        f"{Path(name).stem},{n % 5},{label}" for n, (name, label) in enumerate(expected.items())
    )
    add(Path("c/about.csv"), *rows, head="image_id,age,dx")
    assert re.search(r"about\.csv.*data\.columns\.label", advice(*VISION)[0])
    assert everything(*VISION, "data.columns.label=dx") == expected


def test_class_folders_stay_the_labels_among_captions_and_whatever_their_names():
    class_folders("c")
    Path("c/red").rename("c/real_images")
    Path("c/blue").rename("c/fake_images")
    for n, file in enumerate(Path("c").glob("*/*.JPG")):
        add(file.with_suffix(".txt"), f"A square, number {n}.")
    assert all(name.startswith(label) for name, label in everything(*VISION).items())


def test_classes_may_have_the_words_of_splits_in_their_names():
    for name in "test_tube", "train_station", "images":
        pictures(f"{name}/{{n}}.png", 3)
    assert len(set(everything(*VISION).values())) == 3


def test_masks_are_never_a_class():
    pictures("images/x{n}.png")
    pictures("masks/x{n}.png")
    assert "no file that we can match" in advice(*VISION)[0]


def test_rival_lists_are_all_offered():
    expected = pictures("images/x{n}.png")
    for n, label in enumerate(expected.values()):
        split = "train" if n < 9 else "val"
        for level, name in ("fine", label), ("coarse", label > "a"), ("odd", n % 2):
            add(Path(f"c/{level}_{split}.txt"), f"x{n} {name}")
    _, (coarse, fine, odd) = advice(*VISION)
    assert (coarse, odd) == ("data.label_files=coarse_*.txt", "data.label_files=odd_*.txt")
    pairs = list(expected.items())
    assert by_id(*VISION, fine) == (dict(pairs[:9]), dict(pairs[9:]))


@pytest.mark.parametrize("table", ["lists/labels.txt", "c/more/labels.txt"])
def test_a_run_finds_its_label_files_from_another_folder(table, monkeypatch):
    for n, label in enumerate(pictures("images/x{n}.png").values()):
        add(Path(table), f"x{n} {label}")
    train(*VISION, "data.train=c", f"data.label_files={table}", "trainer.max_steps=2")
    run = Path("run").absolute()
    monkeypatch.chdir("c/images")
    main(["train", f"resume={run}", "trainer.max_steps=3"])
    assert summary_of(run)["steps"] == 3


def test_matlab_structs_label_two_folders_with_the_same_names(monkeypatch):
    for split, count, step in ("train", 12, 1), ("test", 6, -1):
        classes = list(pictures(f"cars_{split}/{{n}}.png", count).values())[::step]
        rows = [(n % 4, label, f"{n}.png") for n, label in enumerate(classes)]
        savemat(f"c/{split}_annos.mat", {"all": records("bbox_x1 class fname", rows)})
    assert list(by_id(*VISION)[1].values()) == classes
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(InputError, match=r"healing-harness\[matlab\]"):
        by_id(*VISION)


def test_an_unlabelled_test_folder_is_passed_over(caplog):
    class_folders("c/train")
    pictures("test/x{n}.png")
    assert len(everything(*VISION)) == 20
    assert "Part of the training set is held out" in caplog.text


def test_a_flat_folder_is_known_by_the_training_classes():
    class_folders("photos")
    names = pictures("images/x{n}.png", 4)
    add(Path("c/list.txt"), *(f"x{n}.png\t{n % 2}\t{['red', 'blue'][n // 2]}" for n in range(4)))
    held = by_id(*VISION, "data.valid=c", path="photos")[1]
    assert held == dict(zip(names, ["red", "red", "blue", "blue"], strict=True))


def test_numpy_arrays_with_the_colours_first():
    images = np.stack([layouts.pixels(n) for n in range(12)]).transpose(0, 3, 1, 2)
    classes = np.array(layouts.CLASSES[:12])[:, None]
    np.savez("a.npz", x_train=images, y_train=classes, x_val=images[:3], y_val=classes[:3])
    valid = built(*VISION, "data.train=a.npz")[0].valid
    assert labels(valid) == [str(valid.pixels(n).mean((1, 2)).argmax()) for n in range(3)]


def test_a_competitions_placeholders_are_no_labels(caplog):
    expected = pictures("train/{n}.png")
    pictures("test/{n}.png", 6)
    rows = (f"{Path(name).stem},{label}" for name, label in expected.items())
    add(Path("c/trainLabels.csv"), *rows, head="id,label")
    add(Path("c/sampleSubmission.csv"), *(f"{n},{'ab'[n % 2]}" for n in range(6)), head="id,label")
    assert everything(*VISION) == expected
    assert "Its test split has no labels" in caplog.text


def test_a_class_may_be_called_masks_and_what_is_in_no_split_is_counted(caplog):
    for split in "train", "val", "extra":
        class_folders(f"c/data/{split}", 2)
        Path(f"c/data/{split}/red").rename(f"c/data/{split}/masks")
    assert Counter(everything(*VISION).values()) == {"blue": 4, "masks": 4}
    assert "lack of a split: 4 files, such as data/extra/blue/0.JPG" in caplog.text


def test_a_table_that_contradicts_the_class_folders_is_asked_about():
    class_folders("c/data", 3)
    rows = (
        f"{colour}/{n}.JPG,{['red', 'blue'][n % 2]}" for colour in ("red", "blue") for n in range(3)
    )
    add(Path("c/data/checked.csv"), *rows, head="file,label")
    assert everything(*VISION, *advice(*VISION)[1])["data/red/1.JPG"] == "blue"
    assert everything(*VISION, "data.columns.label=folder")["data/red/1.JPG"] == "red"


def test_the_splits_of_class_folders_and_of_a_table_are_followed_unless_it_is_taken_whole():
    class_folders("c", 5)
    splits = {
        f"{c}/{n}.JPG": "train" if n < 3 else "val" for c in ("blue", "red") for n in range(5)
    }
    held = {name: name.partition("/")[0] for name, split in splits.items() if split == "val"}
    for name, split in splits.items():
        add(Path(f"c/{split}.txt"), name)
        add(Path("c/all.csv"), f"{name},{name.partition('/')[0]},{split}", head="path,label,split")
    for path in "c", "c/all.csv":
        assert by_id(*VISION, path=path)[1] == held
        assert len(by_id(*VISION, "data.whole=true", path=path)[1]) == 2
    assert by_id(*VISION, "data.valid=c/val.txt")[1] == held


@pytest.mark.parametrize("words", [("False", "True"), ("0", "1")])
def test_a_column_that_marks_the_validation_rows_is_followed(words):
    names = pictures("images/x{n}.png", 12)
    held = dict(list(names.items())[3:8])
    rows = (f"{name},{label},{words[name in held]}" for name, label in names.items())
    add(Path("c/labels.csv"), *rows, head="path,label,is_valid")
    for path in "c", "c/labels.csv":
        assert by_id(*VISION, path=path)[1] == held


def test_an_images_rows_are_one_sample():
    names = pictures("images/x{n}.png")
    rows = (f"{name},{own}" for name, label in names.items() for own in (label, "day"))
    add(Path("c/labels.csv"), *rows, head="path,label")
    for path in "c", "c/labels.csv":
        corpus = built(*VISION, "recipe=vision_multilabel", f"data.train={path}")[0]
        found = labels(corpus.train) + labels(corpus.valid)
        assert sorted(found) == sorted(f"{label}; day" for label in names.values())


def test_a_list_that_is_sorted_by_its_labels(monkeypatch):
    monkeypatch.setattr("harness.recipes.listing.PROBED_ROWS", 4)
    expected = pictures("images/x{n}.png", 22)
    add(Path("c/list.txt"), *(f"{n} {expected[n]}" for n in sorted(expected, key=expected.get)))
    assert everything(*VISION) == expected


def test_many_speakers_whose_clips_have_the_same_names():
    for n, text in enumerate(TEXTS):
        clip(f"c/s{n}/audio/1.wav", seconds=1)
        add(Path(f"c/s{n}/text/1.txt"), text)
    assert everything(*TINY_SPEECH) == {f"s{n}/audio/1.wav": text for n, text in enumerate(TEXTS)}


def test_the_list_of_a_test_split_can_be_scored_beside_a_validation_folder():
    clips("dev/a{n}.wav")
    clips("test/b{n}.wav")
    for split, letter in ("dev", "a"), ("test", "b"):
        add(Path(f"c/{split}.txt"), *(f"{letter}{n} {text}" for n, text in enumerate(TEXTS)))
    assert by_id(*TINY_SPEECH, "data.valid=c/test.txt")[1]["test/b1.wav"] == "red door"
