"""What a model learns of a transcript, and what counts as an error."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from harness.recipes.ctc_speech.text import ScoringConfig, TextConfig

from harness.cli import main
from tests.helpers import TINY_SPEECH, built, clip, train, write_manifest


@pytest.mark.parametrize(
    ("written", "learned"),
    [
        ("[noise] go <unk> on{BREATH}now ++COUGH++", "go on now"),
        ("[door slams] Well-known, <b>isn't</b> it?", "well known isn't it"),
        ("a < b and c > d", "a < b and c > d"),
        ("he (her son) left [as we all knew he would]", "he her son left as we all knew he would"),
    ],
)
def test_tags_go_and_words_in_brackets_stay(written, learned):
    assert TextConfig(punctuation=False).normalise(written) == learned


def errors(written, answer, **rules):
    counts = ScoringConfig(**rules).errors(written, answer)
    words = counts["substitutions"] + counts["deletions"] + counts["insertions"]
    return words, counts["character_errors"], counts["raw_word_errors"]


def test_case_punctuation_and_tags_are_errors_only_in_the_raw_score_or_when_asked_for():
    assert errors("[cough] Goodbye!", "goodbye") == (0, 0, 2)
    assert errors("goodbye", "goodbye, <unk>") == (0, 0, 2)
    assert errors("Goodbye!", "goodbye", punctuation=True) == (1, 1, 1)
    assert errors("Goodbye!", "goodbye", lowercase=False) == (1, 1, 1)


def test_cer_counts_no_spaces_in_a_script_without_them():
    assert errors("\u4f60\u597d\uff0c\u4e16 \u754c", "\u4f60\u597d\u4e16\u754c")[1] == 0
    assert errors("\u4f60 \u597d", "\u4f60\u597d", spaces=True)[1] == errors("a b", "ab")[1] == 1


def test_tags_and_unspoken_marks_are_named(capsys):
    texts = "[noise] a b", "a <unk> [noise]", "b 12", "a & b", "A, b!", "[noise]"
    write_manifest("m.jsonl", [clip(f"{n}.wav", text, 1) for n, text in enumerate(texts)])
    options = [*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl"]
    corpus, _ = built(*options)
    assert corpus.labels["characters"] == list(" !&,12ab")
    assert "does not learn them: [noise] (3), <unk> (1)." in corpus.description
    assert "as written: & 1 2. They are in 2 transcripts" in corpus.description
    assert "learns to spell these tags" in built(*options, "recipe.text.tags=true")[0].description

    assert main(["check", *options, "heal.skip_checks=[all]"]) == 1
    said = capsys.readouterr().out
    assert "line 3: 2.wav: nobody speaks 1 2 as written" in said
    assert "line 4: 3.wav: nobody speaks & as written" in said
    assert "is empty" not in said
    assert (
        "as written: &."
        in built(*options, "recipe.text.characters=ab12", "recipe.text.punctuation=false")[
            0
        ].description
    )


def test_a_stray_letter_in_much_text_is_named():
    row = clip("a.wav", "abc " * 50, 10)
    write_manifest("m.jsonl", [row] * 110 + [row | {"text": "a \u0436"}])
    corpus, _ = built(*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl")
    assert "too rare to be learned: \u0436." in corpus.description
    assert (
        "these letters are of another script than the rest: \u0436"
        in corpus.train.inspect(110).remarks
    )


@pytest.mark.parametrize(("tokens", "stride"), [(10, 4), (20, 3), (24, 2)])
def test_the_stride_leaves_room_for_the_speech_whatever_silence_is_around_it(tokens, stride):
    soundfile.write("a.wav", np.pad(0.3 * np.sin(np.arange(16000)), 32000), 16000)
    write_manifest("m.jsonl", [{"audio": "a.wav", "text": "ab" * (tokens // 2)}])
    corpus, task = built(*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl")
    assert task.model.output_lengths(torch.tensor(1200)) == 1200 // stride
    assert (f"model.stride={stride}" in corpus.description) == (stride != 4)


def test_a_run_keeps_the_stride_that_it_chose(capsys):
    write_manifest("m.jsonl", [clip(f"{n}.wav", "ab" * 12, 1) for n in range(4)])
    options = [*TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl", "resume=auto"]
    train(*options, "trainer.max_steps=1")
    write_manifest("m.jsonl", [clip(f"{n}.wav", "ab" * 12, 3) for n in range(4)])
    train(*options, "trainer.max_steps=2")
    train(*options, "trainer.max_steps=3", "model.stride=auto")
    assert "stride: 2" in Path("run/config.yaml").read_text()
    assert "The run keeps" not in capsys.readouterr().out
