"""Kaldi folders, Lhotse cuts, metadata tables, and audio that needs FFmpeg."""

import gzip
import json
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from harness.recipes.ctc_speech.audio import header, read_audio
from harness.recipes.ctc_speech.clip import Clip

from harness import BadSample, InputError
from harness.cli import main
from tests.helpers import TINY_SPEECH, train, write_manifest
from tests.recipes.packing import (
    CLASSES,
    TEXTS,
    flac,
    heard,
    ids,
    images,
    noise,
    png,
    speech,
    whole,
    write,
    write_tar,
)


def kaldi(folder="corpus/data/train", **files):
    for n in range(4):
        write(f"corpus/audio/a {n}.flac", flac(n, 3))
    usual = {
        "wav_scp": [f"u{n} audio/a {n}.flac" for n in range(4)],
        "text": [f"u{n}\t{TEXTS[n].upper()}" for n in range(4)],
        "utt2spk": [f"u{n} s{n // 2}" for n in range(4)],
    }
    for name, lines in (usual | files).items():
        write(f"{folder}/{name.replace('_', '.')}", "".join(f"{line}\r\n" for line in lines))
    return folder


def problems(samples):
    return {samples.id(index): text for index, text in samples.broken_rows.items()}


def test_a_kaldi_folder_with_its_splits_and_speakers():
    kaldi("corpus/data/dev", text=["u1 red"], wav_scp=["u1 audio/a 1.flac"])
    samples = whole(speech, kaldi())
    assert heard(samples) == [(TEXTS[n], noise(n, 3).tobytes()) for n in range(4)]
    assert ids(speech("corpus/data").valid) == ["u1"]
    assert ids(speech("corpus/data/train/wav.scp").valid) in (["u0", "u1"], ["u2", "u3"])


def test_segments_and_the_lines_that_do_not_match():
    segments = ["a u0 0.5 2", "b u1 1 -1", "c u9 0 1", "d u2 2 1", "e u2 0 1"]
    samples = whole(speech, kaldi(segments=segments, text=[f"{name} one" for name in "abcdf"]))
    for index, expected in enumerate([noise(0, 3)[8000:32000], noise(1, 3)[16000:]]):
        assert np.array_equal(samples.waveform(index) * 2**15, expected[:, 0])
    assert problems(samples) == {
        "c": "train/text, line 3: u9 has no line in wav.scp",
        "d": "train/text, line 4: the segment's bounds are not seconds, such as 2.5",
        "f": "train/text, line 5: f has no line in segments",
        "e": "train/segments, line 5: it has no line in text",
    }


def test_without_speakers_a_recording_stays_on_one_side():
    names = [(f"{r}-{s}", r, s) for r in range(4) for s in range(3)]
    segments = [f"{name} u{r} {s} {s + 1}" for name, r, s in names]
    folder = kaldi(segments=segments, text=[f"{name} one" for name, *_ in names], utt2spk=[])
    held = ids(speech(folder).valid)
    assert (len(held), len({name[0] for name in held})) == (3, 1)


def test_a_command_runs_only_if_the_user_allows_it():
    commands = [f"u{n} touch ran; cat 'corpus/audio/a {n}.flac' |" for n in range(4)]
    folder = kaldi(wav_scp=commands)
    with pytest.raises(InputError, match=r"wav.scp, line 1 gives a command.*data.allow_commands"):
        speech(folder)
    assert not Path("ran").exists()
    samples = whole(speech, folder, "data.allow_commands=true")
    assert heard(samples) == [(TEXTS[n], noise(n, 3).tobytes()) for n in range(4)]

    train(*TINY_SPEECH, f"data.train={folder}", "data.allow_commands=true", "trainer.max_steps=2")
    Path("ran").unlink()
    assert main(["evaluate", "run", "data.cache_gb=0"]) == 2  # A stored run cannot allow it.
    assert not Path("ran").exists()
    assert main(["evaluate", "run", "data.allow_commands=true"]) == 0


def test_a_command_that_fails_is_a_bad_sample():
    folder = kaldi(wav_scp=[f"u{n} echo no such tool >&2; exit 3 |" for n in range(4)])
    with pytest.raises(BadSample, match="ended with code 3: no such tool"):
        whole(speech, folder, "data.allow_commands=true").load(0, False)


def test_an_utterance_that_is_listed_twice_is_refused():
    with pytest.raises(InputError, match="text, line 2: u0 is also on line 1"):
        speech(kaldi(text=["u0 one", "u0 two"]))


def cut(name, start=0, duration=3.0, channel=0, said=(("one", 0, 1),), source=None, **recording):
    source = {"type": "file", "channels": [0, 1], "source": "audio/a.wav"} | (source or {})
    return {
        "id": name,
        "start": start,
        "duration": duration,
        "channel": channel,
        "supervisions": [
            {"text": t, "start": s, "duration": d, "speaker": "ann"} for t, s, d in said
        ],
        "recording": {"sources": [source], "duration": 3.0} | recording,
        "type": "MonoCut",
    }


def cuts(name, *rows):
    Path("corpus/audio").mkdir(parents=True, exist_ok=True)
    soundfile.write("corpus/audio/a.wav", noise(0, 3, 2), 16000)
    write(name, gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return name


def test_lhotse_cuts_with_their_channels_and_supervisions():
    second = cut("b", 0.5, 2, channel=1, said=[("Door", 1, 1), ("red", 0, 1)])
    cuts("corpus/manifests/x_cuts_train.jsonl.gz", cut("a"), second)
    cuts("corpus/manifests/x_cuts_dev.jsonl.gz", cut("c"))
    corpus, both = speech("corpus/manifests"), noise(0, 3, 2)
    expected = [("one", both[:, 0].tobytes()), ("red door", both[8000:40000, 1].tobytes())]
    assert (heard(corpus.train), ids(corpus.valid)) == (expected, ["c"])


def test_a_cut_that_would_be_misread_is_named():
    rows = {
        "Speed transform": cut("1", transforms=[{"name": "Speed"}]),
        "reaches past the cut": cut("2", said=[("one", 2.5, 1)]),
        "no transcript": cut("3", said=[]),
        "MixedCut": {"id": "4", "type": "MixedCut", "tracks": []},
        "of the type url": cut("5", source={"type": "url"}),
        "not a cut": {"id": "6"},
    }
    found = problems(whole(speech, cuts("corpus/cuts.jsonl.gz", cut("0"), *rows.values())))
    assert [why for why, row in rows.items() if why in found[row["id"]]] == list(rows)
    with pytest.raises(InputError, match="allow_commands"):
        speech(cuts("corpus/cuts.jsonl.gz", cut("0", source={"type": "command"})))


def test_a_gzipped_json_list_is_named():
    write("train.json.gz", gzip.compress(b'[{"audio_filepath": "a.wav", "text": "one"}]'))
    with pytest.raises(InputError, match="is one JSON list"):
        speech("train.json.gz")


def test_a_torn_gzip_file_is_refused():
    name = cuts("corpus/cuts.jsonl.gz", *(cut(str(n)) for n in range(9)))
    write(name, Path(name).read_bytes()[:-20])
    with pytest.raises(InputError, match="is damaged"):
        speech(name)


def test_folders_with_a_metadata_table_in_each_split():
    for split, numbers in ("train", range(6)), ("test", range(6, 9)):
        for n in numbers:
            write(f"set/{split}/part{n % 2}/{n}.png", png(n))
            write(f"set/{split}/{n}.flac", flac(n))
        rows = [f"part{n % 2}/{n}.png,{n}.flac,{CLASSES[n % 3]},{TEXTS[n % 4]}" for n in numbers]
        write(
            f"set/{split}/metadata.csv", "\n".join(["file_name,audio,label,transcription", *rows])
        )
    corpus = images("set")
    assert (corpus.labels["classes"], len(corpus.valid)) == (sorted(CLASSES), 3)
    assert [text for text, _ in heard(speech("set").valid)] == TEXTS[2:] + TEXTS[:1]


def test_a_metadata_table_without_labels_leaves_the_class_folders_in_charge():
    for n in range(6):
        write(f"set/{CLASSES[n % 3]}/{n}.png", png(n))
    write_manifest("set/metadata.jsonl", [{"file_name": "red/0.png", "camera": "x"}])
    assert len(whole(images, "set")) == 6


def chirp(seconds=8, rate=48000):
    time = np.arange(seconds * rate) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 40 * time) * time)).astype(np.float32)


def encode(name, codec, **options):
    with av.open(name, "w", **options) as container:
        stream = container.add_stream(codec, 48000, layout="mono", bit_rate=128_000)
        frame = av.AudioFrame.from_ndarray(chirp()[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4a", "aac"), ("b.m4a", "alac"), ("c.mka", "flac")]
)
@pytest.mark.parametrize("offset_s", [None, 0.5, 5])
def test_ffmpegs_audio_is_read_at_the_right_place(name, codec, offset_s):
    encode(name, codec)
    expected = chirp() if offset_s is None else chirp()[int(48000 * offset_s) :][:96000]
    clip = Clip("", name, offset_s=offset_s, duration_s=2)
    audio = read_audio(clip, 48000).numpy()
    assert header(clip) == (pytest.approx(len(expected) / 48000, abs=0.03), 48000, 1)
    assert np.abs(audio[: len(expected)] - expected).mean() < 0.015


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "libopus"), ("a.aac", "aac"), ("a.wma", "wmav2")]
)
def test_other_containers_also_in_a_shard(name, codec):
    encode(name, codec)
    write_tar("a.tar", [(name, Path(name).read_bytes()), ("a.txt", "one")])
    audio = whole(speech, "a.tar").waveform(0)
    assert (len(audio) / 16000, audio.std()) == (
        pytest.approx(8, abs=0.1),
        pytest.approx(0.283, abs=0.02),
    )


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}])
def test_a_truncated_m4a_is_not_taken_for_a_short_one(options):
    encode("a.m4a", "aac", options=options)
    write("a.m4a", (content := Path("a.m4a").read_bytes())[: len(content) // 2])
    with pytest.raises((BadSample, OSError), match="truncated"):
        read_audio(Clip("", "a.m4a"), 16000)


def test_without_pyav_the_reason_names_the_extra(monkeypatch):
    encode("a.m4a", "aac")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadSample, match=r"healing-harness\[audio\]"):
        read_audio(Clip("", "a.m4a"), 16000)


def test_once_pyav_is_installed_no_cache_remembers_its_absence(monkeypatch):
    encode("a.m4a", "aac")
    content = Path("a.m4a").read_bytes().replace(b"Lavf", b"caf\xe9")  # A tag that is not UTF-8.
    write_tar("a.tar", [("a.m4a", content), ("a.txt", "one")])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        assert whole(speech, "a.tar").seconds[0] == 0
    assert whole(speech, "a.tar").seconds[0] == pytest.approx(8, abs=0.03)
