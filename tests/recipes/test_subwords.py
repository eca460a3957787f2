import json
from pathlib import Path

import pytest
import sentencepiece
import torch
from harness.recipes.ctc_speech.vocabulary import Subwords, learn_pieces
from hypothesis import given
from hypothesis import strategies as st

from harness.cli import main
from tests.helpers import TINY_SPEECH, built, clip, log_of, train, write_manifest

TEXTS = ["seven eleven", "even seven", "eleven", "sé\u0301 ﬁ 你好"] * 5
CHARACTERS = sorted(set("".join(TEXTS)))
PIECES = Subwords(CHARACTERS, learn_pieces(TEXTS, CHARACTERS, 30))
DATA = "data.train=m.jsonl", "data.valid=m.jsonl"


@given(st.text(CHARACTERS, max_size=30))
def test_any_text_of_the_alphabet_comes_back(text):
    path = [label for piece in PIECES.encode(text) for label in (piece, piece, 0)]
    assert PIECES.decode(path) == " ".join(text.split())


def test_frequent_words_are_single_pieces_and_unknown_characters_have_no_label():
    assert [PIECES.tokens[label] for label in PIECES.encode("seven eleven")] == [
        " seven",
        " eleven",
    ]
    assert PIECES.encode("seven?") == PIECES.encode("seven")
    assert len(PIECES) == 30 + 1


def test_the_model_that_is_rebuilt_from_its_pieces_encodes_as_sentencepieces_own():
    Path("text").write_text("\n".join(TEXTS[:3] * 5))
    options = {"model_type": "bpe", "vocab_size": 18, "bos_id": -1, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input="text", model_prefix="theirs", **options)
    theirs = sentencepiece.SentencePieceProcessor(model_file="theirs.model")
    ours = Subwords("", theirs.id_to_piece(list(range(1, 18))))
    for text in ("seven eleven", "levee nee seen vessel"):
        assert ours.encode(text) == theirs.encode(text)


def test_feasibility_counts_pieces():
    rows = [clip(f"{n}.wav", "seven eleven seven", 0.3) for n in range(9)]
    write_manifest("m.jsonl", [*rows, clip("odd.wav", "s e v l n s e v l n", 0.3)])
    train(
        *TINY_SPEECH,
        *DATA,
        "recipe.text.subwords=16",
        "trainer.max_steps=3",
        "heal.max_bad_share=0.2",
    )
    assert [row["id"] for row in log_of("run", "quarantine")] == ["odd.wav"]
    corpus, task = built(*TINY_SPEECH, *DATA)
    assert len(task.screen(corpus.train)) == 10  # As characters, none fits.


@pytest.mark.further
def test_the_pieces_travel_with_checkpoints_and_exports():
    write_manifest("m.jsonl", [clip(f"{n}.wav", TEXTS[n % 3]) for n in range(9)])
    options = (
        *TINY_SPEECH,
        *DATA,
        "recipe.text.subwords=16",
        "schedule=constant",
        "schedule.warmup_steps=0",
    )
    whole = train(*options, "trainer.max_steps=4", folder="whole")
    train(*options, "trainer.max_steps=2")
    assert train("resume=run", "trainer.max_steps=4")["weights_sha256"] == whole["weights_sha256"]
    Path("m.jsonl").unlink()
    Path("run/checkpoints/step-00000004.pt").rename("alone.pt")
    assert main(["predict", "alone.pt", "0.wav"]) == main(["export", "alone.pt", "out"]) == 0
    outputs = json.loads(Path("out/model.json").read_text())["outputs"]
    labels = sentencepiece.SentencePieceProcessor(model_file="out/subwords.model").encode("seven")
    assert "".join(outputs[label] for label in labels) == " seven"
    assert torch.export.load("out/model.pt2").module()(torch.randn(8000)).shape[1] == len(outputs)


def test_too_few_pieces_are_refused_and_too_many_are_what_the_text_gives(capsys):
    write_manifest("m.jsonl", [clip(f"{n}.wav", "ab cd") for n in range(4)])
    train(*TINY_SPEECH, *DATA, "recipe.text.subwords=4", code=2)
    assert "no room for the 5 characters" in capsys.readouterr().err
    for count, found in (5, 5), (1000, 13):
        corpus, _ = built(*TINY_SPEECH, *DATA, f"recipe.text.subwords={count}")
        assert f"in {found} subwords" in corpus.description


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("text", "given", "metric"),
    [
        ("ab ba", [], "wer"),
        ("你好 ok 世界", [], "cer"),
        ("สวัสดี", [], "cer"),
        ("你好", ["trainer.best_metric=wer"], "wer"),
    ],
)
def test_the_best_checkpoint_follows_cer_in_a_script_without_spaces(text, given, metric):
    write_manifest("m.jsonl", [clip(f"{n}.wav", text) for n in range(4)])
    train(*TINY_SPEECH, *DATA, *given, "trainer.max_steps=1")
    assert torch.load("run/checkpoints/best.pt")["config"]["trainer"]["best_metric"] == metric
