import random
from collections import Counter

import jiwer
import pytest
import torch
from harness.recipes.ctc_speech.features import AugmentConfig, FeatureConfig, LogMel, augment
from harness.recipes.ctc_speech.models import BiLSTM, ConvBiLSTM
from harness.recipes.ctc_speech.recipe import SAMPLE
from harness.recipes.ctc_speech.text import (
    TextConfig,
    characters_and_frames,
    count_errors,
)
from harness.recipes.ctc_speech.vocabulary import Vocabulary
from hypothesis import given
from hypothesis import strategies as st

from harness.numerics.ctc import frames_needed
from tests.helpers import TINY_SPEECH, built, clip, log_of, train, write_manifest

SENTENCES = st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=6).map(" ".join)


@given(SENTENCES, SENTENCES)
def test_error_rates_equal_jiwers(reference, hypothesis):
    counts = count_errors(reference, hypothesis)
    theirs = jiwer.process_words(reference, hypothesis)
    edits = [counts[name] for name in ("substitutions", "deletions", "insertions")]
    assert edits == [theirs.substitutions, theirs.deletions, theirs.insertions]
    assert sum(edits) / counts["words"] == theirs.wer
    assert counts["character_errors"] / counts["characters"] == jiwer.cer(reference, hypothesis)


@given(st.lists(st.text("abé😀", max_size=5), min_size=1, max_size=8))
def test_frames_needed_in_bulk_equal_those_of_each_transcript(texts):
    characters, frames = characters_and_frames(texts)
    assert (characters, frames.tolist()) == (
        Counter("".join(texts)),
        list(map(frames_needed, texts)),
    )


def test_greedy_decoding():
    assert Vocabulary(" ab").decode([1, 2, 2, 0, 2, 1, 0, 1, 3, 0]) == "aa b"


@pytest.mark.parametrize(
    ("options", "text", "normal"),
    [
        ({}, " CAFE\u0301\t au  lait\u200b ", "café au lait"),
        ({}, "नमस्ते, สวัสดี", "नमस्ते, สวัสดี"),
        ({"punctuation": False}, "नमस्ते। 'Don\u2019t', twenty-one!", "नमस्ते don't twenty one"),
        ({"form": "NFKC", "lowercase": False}, "\uff21\ufb01", "Afi"),
        ({"form": "NFD"}, "É", "e\u0301"),
    ],
)
def test_normalisation(options, text, normal):
    assert TextConfig(**options).normalise(text) == normal


@given(st.integers(1, 60), st.integers(0, 100))
def test_augmentation_fits_any_clip_and_leaves_the_original(frames, seed):
    random.seed(seed)
    features = torch.ones(frames, 8)
    (changed,) = augment(features, AugmentConfig(0.3, 0.2, 2, 0.5, 20, 100, 0, False), 10, frames)
    assert len(changed) >= frames
    assert changed.shape[1] == 8
    assert features.all()


@pytest.mark.parametrize("samples", [1, 399, 400, 16000, 16161])
def test_the_frame_count_is_known_from_the_duration_and_silence_is_finite(samples):
    log_mel = LogMel(FeatureConfig(16000, 40, 25, 10, "clip"))
    features = log_mel(torch.zeros(samples))
    assert features.shape == (log_mel.num_frames(torch.tensor(samples)), 40)
    assert not features.any()


def test_the_bilstm_equals_a_packed_one():
    ours, packed = BiLSTM(6), torch.nn.LSTM(6, 3, batch_first=True, bidirectional=True)
    backward = {f"{name}_reverse": value for name, value in ours.back.state_dict().items()}
    packed.load_state_dict(ours.ahead.state_dict() | backward)
    x = torch.randn(2, 7, 6)
    torch.testing.assert_close(ours(x, torch.tensor([7, 4]))[1, :4], packed(x[1:, :4])[0][0])


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
def test_a_clips_output_does_not_depend_on_its_padding(stride):
    model = ConvBiLSTM(
        9, 5, channels=2, width=8, layers=2, stride=stride, dropout=0, conv_layers=2
    ).eval()
    x = torch.randn(2, 40, 9)
    alone = model(x[1:, :17], torch.tensor([17]))[0]
    assert len(alone) == model.output_lengths(torch.tensor(17))
    torch.testing.assert_close(model(x, torch.tensor([40, 17]))[1, : len(alone)], alone)


@pytest.mark.parametrize("heal", ["true", "false"])
def test_infeasible_clips_are_filtered_whatever_the_manifest_says_and_count_in_validation(heal):
    good = [clip(f"{n}.wav") for n in range(14)]
    short, lying = clip("short.wav", "a" * 8), clip("lying.wav", "a" * 8, duration=9)
    understated = clip("understated.wav", duration=0.01)
    write_manifest("train.jsonl", [*good, short, lying, understated])
    write_manifest("valid.jsonl", [good[0], short, {"audio_filepath": "gone.wav", "text": "a b c"}])
    data = "data.train=train.jsonl", "data.valid=valid.jsonl"
    run = train(*TINY_SPEECH, *data, "trainer.max_steps=6", f"heal.enabled={heal}")
    assert [row["id"] for row in log_of("run", "quarantine")] == ["short.wav", "lying.wav"]
    assert (run["status"], run["metrics"]["infeasible"]) == ("completed", 1)
    assert run["metrics"]["wer"] >= 4 / 5
    assert "gone.wav" in run["warnings"][-1]


def test_the_sample_is_small_synthetic_and_has_unseen_voices():
    corpus, _ = built()
    train_voices, valid_voices = ({c.speaker for c in s.rows} for s in (corpus.train, corpus.valid))
    assert len(train_voices) > 4
    assert not train_voices & valid_voices
    assert sum(path.stat().st_size for path in SAMPLE.glob("synthetic-*.opus")) < 3e6


@pytest.mark.further
def test_the_recipe_learns():
    small = "model.width=64", "model.layers=1", "model.channels=8", "data.batch_size=8"
    assert train(*small, "optim.lr=0.015", "trainer.max_steps=400")["metrics"]["cer"] < 0.5


@pytest.mark.further
@pytest.mark.parametrize(
    "choice", ["model=conformer", "optimizer=sgd", "schedule=linear", "trainer.precision=bf16"]
)
def test_shipped_configs_train(choice):
    run = train("experiment=smoke", "model.width=16", "model.layers=1", "data.batch_size=4", choice)
    first, last = (row["loss"] for row in log_of("run", "metrics")[:2])
    assert (run["status"], run["steps"]) == ("completed", 20)
    assert last < first


@pytest.mark.further
def test_the_large_preset_takes_a_step():
    run = train(
        "model=large_conformer", "model.layers=1", "data.batch_size=2", "trainer.max_steps=1"
    )
    assert (run["status"], run["steps"]) == ("completed", 1)
