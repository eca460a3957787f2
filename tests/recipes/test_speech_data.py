import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from harness.recipes.ctc_speech.audio import read_audio
from harness.recipes.ctc_speech.clip import Clip

from harness import BadSample, InputError
from harness.cli import main
from tests.helpers import TINY_SPEECH, built, clip, log_of, train, write_manifest


def tone(rate, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    return np.stack([wave] * channels, 1)


def listed(samples):
    return [(samples.id(i), samples.label(i)) for i in range(len(samples))]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.wav", 44101, 6, "PCM_24"),
        ("a.wav", 96000, 2, "DOUBLE"),
        ("a.flac", 22050, 2, "PCM_16"),
        ("a.mp3", 32000, 2, "MPEG_LAYER_III"),
        ("a.ogg", 48000, 1, "OPUS"),
        ("ä b.ogg", 11025, 2, "VORBIS"),
    ],
)
def test_any_audio_is_mixed_down_resampled_and_cut(name, rate, channels, subtype):
    soundfile.write(name, tone(rate, channels), rate, subtype)
    audio = read_audio(Clip("", name, offset_s=0.25, duration_s=0.5), 16000)
    assert len(audio) == pytest.approx(8000, abs=1)
    assert torch.fft.rfft(audio).abs().argmax() == 220
    assert audio[2000:].std().item() == pytest.approx(0.354, abs=0.03)


def test_opposite_phases_do_not_cancel():
    soundfile.write("a.wav", tone(16000, 2) * [1, -1], 16000, "FLOAT")
    assert read_audio(Clip("", "a.wav"), 16000).max() > 0.49


def test_stereo_and_other_rates_are_counted():
    soundfile.write("stereo.wav", tone(16000, 2), 16000)
    rows = [clip("a.wav", rate=8000), clip("b.wav", rate=44100), clip("c.wav", duration=0.5)]
    write_manifest("m.jsonl", [*rows, {"audio_filepath": "stereo.wav", "text": "a"}])
    corpus, _ = built("data.train=m.jsonl", "data.valid=m.jsonl")
    assert "Of 4 clips looked at, 2 will be resampled and 1 mixed down." in corpus.description


@pytest.mark.one_in(9)
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        (
            "m.json",
            '{"audio_filepath": "w/a.wav", "offset": 0.5, "duration": 1.25, "text": "Ça"}',
            [],
        ),
        ("m.csv", "path,start,end,text\nw/a.wav,0.5,1.75,Ça\n", []),
        ("m.csv", "ID,wav,Duration,Offset,wrd\n1,w\\a.wav,1.25,0.5,Ça\n", []),
        ("m.csv", "Take 2;;;\n\nFile Name;Duration;Offset;Transcript\nw/a.wav;1,25;0,5;Ça\n", []),
        ("m.tsv", "x\ty\toffset\tduration\nw/a.wav\tÇa\t.5\t1.25", ["path=x", "text=y"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_form_of_a_manifest_gives_the_same_clip(name, content, options, encoding):
    clip("corpus/w/a.wav", seconds=3)
    Path("corpus", name).write_text(content, encoding=encoding, newline="\r\n")
    data = f"data.train=corpus/{name}", f"data.valid=corpus/{name}"
    samples = built(*data, *(f"data.columns.{option}" for option in options))[0].train
    assert samples.label(0) == "ça"
    whole = read_audio(Clip("", "corpus/w/a.wav"), 16000)
    assert torch.equal(samples.waveform(0), whole[8000:28000])


@pytest.mark.parametrize(("ending", "opener"), [("tsv", open), ("tsv.gz", gzip.open)])
def test_a_common_voice_folder(ending, opener):
    for split, sentences in {"train": ['"Open', "two", 'end."'], "dev": ["one"]}.items():
        lines = ["client_id\tpath\tsentence\tup_votes"]
        for n, sentence in enumerate(sentences):
            clip(f"cv/clips/{split}{n}.mp3", seconds=1)
            lines.append(f"c{n}\t{split}{n}.mp3\t{sentence}\t2")
        with opener(f"cv/{split}.{ending}", "wt") as file:
            file.write("\n".join(lines))
    corpus, _ = built("data.train=cv")
    assert [text for _, text in listed(corpus.train)] == ['"open', "two", 'end."']
    assert listed(corpus.valid) == [("dev0.mp3", "one")]


def test_librispeech_folders_with_and_without_their_own_split():
    for part, speaker in [("train-clean-5", s) for s in (19, 26, 27)] + [("dev-clean", 84)]:
        folder = Path(f"LibriSpeech/{part}/{speaker}/1")
        for n in range(2):
            clip(f"{folder}/{speaker}-1-000{n}.flac")
            (folder / f"{speaker}-1-000{n}.lab").touch()
        (folder / f"{speaker}-1.trans.txt").write_text(
            f"{speaker}-1-0000 A B\n{speaker}-1-0001 C\n"
        )
    corpus, _ = built("data.train=LibriSpeech", "data.valid=LibriSpeech")
    assert (len(corpus.train), listed(corpus.valid)[0]) == (
        6,
        ("dev-clean/84/1/84-1-0000.flac", "a b"),
    )
    corpus, _ = built("data.train=LibriSpeech/train-clean-5")
    assert len({c.speaker for c in corpus.valid.rows}) == 1
    assert len(corpus.valid) == 2


def test_a_pattern_finds_the_speaker_in_the_file_name():
    write_manifest("m.jsonl", [clip(f"an{n}-{'abcd'[n % 4]}-b.wav") for n in range(12)])
    corpus, _ = built("data.train=m.jsonl", r"data.group_pattern=-(\w+)-")
    assert len(corpus.valid) == 3
    assert len({name.split("-")[1] for name, _ in listed(corpus.valid)}) == 1


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"duration": 500}, [], "not in seconds"),
        ({"text": "ab9"}, ["recipe.text.characters=AB ab"], "lacks: '9'"),
        ({}, ["data.columns.text=words"], "no column is named words"),
        ({}, ["data.root=elsewhere"], "Set data.root"),
    ],
)
def test_a_manifest_that_is_wrong_throughout_is_refused(row, options, message):
    write_manifest("m.jsonl", [clip(f"{n}.wav") | row for n in range(4)])
    with pytest.raises(InputError, match=message):
        built("data.train=m.jsonl", *options)


def test_a_clip_beyond_the_limit_is_refused_by_its_header():
    clip("long.wav", seconds=3)
    with pytest.raises(BadSample, match=r"recipe\.max_seconds=2"):
        read_audio(Clip("", "long.wav"), 16000, 2)


def broken_corpus():
    """Returns the ids of the unusable rows."""
    rows = [clip(f"good{n}.wav") for n in range(30)]
    names = "missing", "empty", "junk", "cut", "nan", "silent", "no_frames"
    rows += [clip(f"{name}.wav", duration=0.5) for name in names]
    Path("missing.wav").unlink()
    Path("empty.wav").write_bytes(b"")
    Path("junk.wav").write_text("<html>Not found</html>")
    Path("cut.wav").write_bytes(Path("cut.wav").read_bytes()[:9000])
    soundfile.write("nan.wav", np.full(8000, np.nan), 16000, "FLOAT")
    soundfile.write("silent.wav", np.zeros(8000), 16000)
    soundfile.write("no_frames.wav", np.zeros(0), 16000)
    rows += [clip("wordy.wav", "ab" * 20), clip("null.wav", None), clip("late.wav", offset=9)]
    rows += [clip("odd.wav", duration=-1), clip("noise.wav", ""), rows[0]]
    write_manifest("train.jsonl", rows)
    with open("train.jsonl", "a") as file:
        file.write(json.dumps(rows[1])[:20])
    write_manifest("valid.jsonl", [rows[1], clip("v.wav", "aß")])
    return {f"{n}.wav" for n in (*names, "wordy", "null")} | {"late.wav@9", "train.jsonl:44"}


DATA = "data.train=train.jsonl", "data.valid=valid.jsonl", "heal.max_bad_share=0.5"


@pytest.mark.further
@pytest.mark.parametrize("workers", [0, 2])
def test_training_sets_aside_exactly_the_unusable_rows(workers):
    unusable = broken_corpus()
    run = train(*TINY_SPEECH, *DATA, "trainer.max_epochs=2", f"data.workers={workers}")
    assert {row["id"] for row in log_of("run", "quarantine")} == unusable
    assert (run["status"], run["lr_scale"]) == ("healed", 1)


@pytest.mark.further
def test_check_lists_every_problem_with_its_row_and_writes_nothing(capsys):
    unusable, before = broken_corpus(), set(Path().iterdir())
    assert main(["check", *DATA]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert {line.split(": ")[1] for line in lines if line.startswith("unusable")} == unusable
    assert [line.removeprefix("remark").strip() for line in lines if line.startswith("remark")] == [
        "train.jsonl, line 42: noise.wav: the transcript is empty",
        "train.jsonl, line 43: good0.wav: a duplicate of good0.wav train.jsonl, line 1",
        "valid.jsonl, line 1: good1.wav: also in train, as good1.wav train.jsonl, line 2",
        "valid.jsonl, line 2: v.wav: unknown characters: 'ß'",
    ]
    assert set(Path().iterdir()) == before
    assert main(["check"]) == 0


def test_a_file_that_changes_before_a_resume_does_not_reshuffle_the_rest():
    write_manifest("m.jsonl", [clip(f"{n}.wav", seconds=0.3 + n / 20) for n in range(20)])
    options = *TINY_SPEECH, "data.train=m.jsonl", "resume=auto"
    train(*options, "trainer.max_steps=1")
    first = np.load("run/sizes.npy")
    clip("3.wav", seconds=2)
    train(*options, "trainer.max_steps=2")
    assert (np.load("run/sizes.npy") == first).all()


@pytest.mark.further
def test_cached_features_follow_the_file_and_the_settings():
    write_manifest("m.jsonl", [clip("a.wav")])

    def features(*options):
        corpus, _ = built("data.train=m.jsonl", "data.valid=m.jsonl", *options)
        return corpus.train.load(0, False)["features"]

    first = features()
    assert torch.equal(features(), first)
    assert features("recipe.features.mel_bands=20").shape[1] == 20
    soundfile.write("a.wav", tone(16000)[:8000], 16000)
    assert not torch.equal(features(), first)
    assert torch.equal(features(), features("data.cache_gb=0"))
