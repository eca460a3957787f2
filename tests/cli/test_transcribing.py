"""`predict` and `evaluate` with a speech model that has learned its language."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile
from harness.recipes.ctc_speech import audio, windows
from harness.recipes.ctc_speech.clip import Clip

from harness.cli import main
from tests.helpers import train, write_manifest
from tests.recipes.speaking import RATE, WORDS, sentences, spoken, write_arpa, write_corpus


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("tones")
    write_manifest(home / "train.jsonl", write_corpus(home, 64, seed=0))
    write_manifest(home / "valid.jsonl", write_corpus(home, 8, seed=1))
    small = "model.width=32", "model.layers=1", "model.channels=4", "data.batch_size=8"
    gentle = "recipe.augment.frequency_masks=0", "recipe.augment.time_masks_per_s=0"
    options = f"data.train={home}", f"data.cache_dir={home}", "trainer.max_steps=250"
    assert train(*small, *gentle, *options, folder=home / "run")["metrics"]["wer"] == 0
    return str(home / "run")


def printed(capsys, *arguments, code=0):
    capsys.readouterr()
    assert main(list(arguments)) == code
    return capsys.readouterr().err if code == 2 else capsys.readouterr().out


def write_long(name, count):
    """Returns the words with their spans."""
    pieces, words = [], []
    for text, waveform, spans in sentences(count, seed=2):
        start = sum(map(len, pieces)) / RATE
        words += [(w, start + a, start + b) for w, (a, b) in zip(text.split(), spans, strict=True)]
        pieces += [waveform, np.random.default_rng(0).normal(0, 2e-3, RATE // 10)]
    soundfile.write(name, np.concatenate(pieces), RATE)
    return words


@pytest.mark.further
@pytest.mark.parametrize("search", [[], ["--lm", "lm.arpa"]])
def test_a_long_recording_is_read_in_windows_and_its_words_are_timed(
    run, search, capsys, monkeypatch
):
    said, longest, read = write_long("long.flac", 50), [], audio._read
    write_arpa(dict.fromkeys(WORDS, -0.7))
    monkeypatch.setattr(audio, "_read", lambda *given: longest.append(given[-1]) or read(*given))
    arguments = "long.flac", "--timestamps", "--log-probs", "out", *search
    found = json.loads(printed(capsys, "predict", run, *arguments))
    assert found["text"].split() == [w["word"] for w in found["words"]] == [w for w, *_ in said]
    for word, (_, start, end) in zip(found["words"], said, strict=True):
        assert start - 0.25 < word["start"] < word["end"] < end + 0.25
        assert 0.2 < word["confidence"] <= 1
    seconds = soundfile.info("long.flac").duration
    assert max(longest) <= windows.READ_AT_ONCE_S * RATE < seconds * RATE
    assert len(np.load("out/0000-long.npy")) == pytest.approx(25 * seconds, abs=2)


def test_speech_without_a_pause_is_cut_all_the_same_and_mere_noise_gets_no_words(run, capsys):
    text = " ".join(random.Random(0).choices(WORDS, k=120))
    noise = np.random.default_rng(0).normal(0, 2e-3, 30 * RATE)
    soundfile.write("long.wav", np.concatenate([noise, spoken(text, random.Random(0))[0]]), RATE)
    found = windows.windows_of(Clip("long", "long.wav"), Path("copy"))
    assert max(each.clip.duration_s for each in found) <= 23
    assert [each.own_until_s for each in found[:-1]] == [each.own_from_s for each in found[1:]]
    assert [each.is_steady for each in found] == [each.own_until_s < 30 for each in found]
    words = json.loads(printed(capsys, "predict", run, "--timestamps", "long.wav"))["words"]
    starts = [word["start"] for word in words]
    assert starts == sorted(set(starts))
    assert 27 < starts[0] < 31 < 70 < starts[-1]


@pytest.mark.parametrize("speaks", [True, False])
def test_speech_under_a_loud_hum_is_not_taken_for_mere_noise(speaks):
    speech = spoken(" ".join(random.Random(0).choices(WORDS, k=120)), random.Random(0))[0]
    hum = np.sin(2 * np.pi * 100 * np.arange(len(speech)) / RATE)
    hiss = np.random.default_rng(0).normal(0, 2e-3, len(speech))
    soundfile.write("long.wav", 0.1 * speaks * speech + 0.5 * hum + hiss, RATE)
    found = windows.windows_of(Clip("long", "long.wav"), Path("copy"))
    assert len(found) > 1 and {each.is_steady for each in found} == {not speaks}


def test_silence_around_a_clip_changes_no_word(run, capsys):
    ((text, waveform, _),) = sentences(1, seed=3)
    soundfile.write("padded.wav", np.pad(waveform, RATE // 2), RATE)
    soundfile.write("tight.wav", waveform[RATE // 5 : -RATE // 5], RATE)
    lines = printed(capsys, "predict", run, "padded.wav", "tight.wav")
    assert lines == f"padded.wav\t{text}\ntight.wav\t{text}\n"


def test_subtitles_go_to_the_console_or_to_a_file_for_each_recording(run, capsys):
    Path("more").mkdir()
    said = write_long("talk.wav", 1), write_long("more/talk.wav", 1)
    srt = printed(capsys, "predict", run, "talk.wav", "--timestamps", "srt")
    assert srt.splitlines()[::2] == ["1", " ".join(word for word, *_ in said[0])]
    both = "predict", run, "talk.wav", "more", "--timestamps", "srt"
    assert "Give --output" in printed(capsys, *both, code=2)
    listed = printed(capsys, *both, "--output", "out").split()
    assert listed == ["talk.wav", "out/talk.srt", "more/talk.wav", "out/talk-0001.srt"]
    assert {p.name: p.read_text() for p in Path("out").iterdir()} == {
        "talk.srt": srt,
        "talk-0001.srt": srt,
    }


@pytest.mark.parametrize("given", ["clips", "clips/list.jsonl", "clips/list.csv", "kaldi"])
def test_predict_takes_folders_and_manifests_without_transcripts(run, given, capsys):
    for folder in "clips", "kaldi":
        Path(folder).mkdir()
    rows = write_corpus("clips", 3, seed=4)
    names = [row["audio_filepath"] for row in rows]
    write_manifest("clips/list.jsonl", [{"audio_filepath": name} for name in names])
    Path("clips/list.csv").write_text("\n".join(["clip", *names]))
    Path("clips/._4-0.wav").write_text("")
    Path("kaldi/wav.scp").write_text("".join(f"{name} clips/{name}\n" for name in names))
    column = ["data.columns.path=clip"] * given.endswith("csv")
    lines = printed(capsys, "predict", run, given, "--device", "cpu", *column).splitlines()
    prefix = "clips/" * (given == "clips")
    assert lines == [f"{prefix}{row['audio_filepath']}\t{row['text']}" for row in rows]


def test_a_segments_times_start_with_the_segment(run, capsys):
    word, start, end = write_long("long.wav", 3)[4]
    segment = {"audio_filepath": "long.wav", "offset": start - 0.15, "duration": end - start + 0.3}
    write_manifest("m.jsonl", [segment, {"audio_filepath": "gone.wav"}])
    (found,) = json.loads(printed(capsys, "predict", run, "m.jsonl", "--timestamps", code=1))[
        "words"
    ]
    assert (found["word"], found["end"] < 0.7) == (word, True)


def test_tuning_finds_weights_that_undo_a_misleading_language_model(run, capsys):
    write_arpa({"a": -0.1, "b": -0.1, "c": -0.1, "ab": -4, "ca": -4})
    printed(capsys, "evaluate", run, "--lm", "lm.arpa", "--lm-weight", "2", "--output", "heavy")
    shown = printed(capsys, "evaluate", run, "--lm", "lm.arpa", "--tune", "--output", "tuned")
    heavy, tuned = (json.loads(Path(f, "metrics.json").read_text()) for f in ("heavy", "tuned"))
    assert tuned["metrics"]["wer"] == 0 < heavy["metrics"]["wer"]
    assert f"--lm-weight {tuned['search']['lm_weight']:g} " in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "--tune"], "Give --lm too"),
        (["evaluate", "--beam", "5", "--word-bonus", "1"], "Give --lm too"),
        (["evaluate", "--beam", "0"], "--beam=0"),
        (["evaluate", "--lm", "gone.arpa"], "gone.arpa"),
        (["predict", "."], "holds no audio"),
        (["predict", "a.wav", "--output", "out"], "--timestamps"),
    ],
)
def test_flags_that_do_not_fit_are_refused(run, arguments, message, capsys):
    assert message in printed(capsys, arguments[0], run, *arguments[1:], code=2)
