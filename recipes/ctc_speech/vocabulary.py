"""The model's outputs: the blank, and then characters or subword pieces."""

import io
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from harness.errors import InputError
from harness.numerics.ctc import frames_needed
from harness.tasks.recipe import Labels

from .text import UNSPACED

BLANK = 0
WORD_START = "\u2581"  # SentencePiece's sign for a space.


class Vocabulary:
    def __init__(self, characters: Sequence[str]) -> None:
        self.characters = list(characters)
        self.tokens = ["", *characters]  # The text of each output.
        self._labels = {character: i for i, character in enumerate(characters, BLANK + 1)}
        self.gap = self._labels.get(" ", BLANK)  # The label between two words.

    @staticmethod
    def of(labels: Labels) -> "Vocabulary":
        if "pieces" in labels:
            return Subwords(labels["characters"], labels["pieces"])
        return Vocabulary(labels["characters"])

    def __len__(self) -> int:
        return len(self.tokens)

    def unknown(self, text: Iterable[str]) -> str:
        return " ".join(map(repr, sorted(set(text).difference(self._labels))))

    def encode(self, text: str) -> list[int]:
        """Characters outside the vocabulary have no label. Scoring still counts them as errors."""
        return [self._labels[character] for character in text if character in self._labels]

    def decode(self, path: Iterable[int]) -> str:
        """The text of a label for each frame."""
        return " ".join("".join(self.tokens[label] for label, _ in groupby(path)).split())

    def spellings(self, word: str) -> list[list[int]]:
        """The ways in which the model may emit a word within a sentence, with its space."""
        return [self.encode(f"{word} "), *[self.encode(word)] * bool(UNSPACED.match(word[-1]))]


class Subwords(Vocabulary):
    """Byte-pair encoding. The pieces in their order are the whole SentencePiece model, so a
    checkpoint holds it as plain text."""

    def __init__(self, characters: Sequence[str], pieces: Sequence[str]) -> None:
        super().__init__(characters)
        self.tokens = ["", *(piece.replace(WORD_START, " ") for piece in pieces)]
        self.gap = BLANK  # A piece has its space in itself.
        model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.normalizer_spec.name = "identity"
        model.pieces.add(piece="<unk>", type=model.SentencePiece.UNKNOWN)  # In the blank's place.
        for rank, piece in enumerate(pieces):
            model.pieces.add(piece=piece, score=-rank)
        self.model_file: bytes = model.SerializeToString()
        self._encoder = sentencepiece.SentencePieceProcessor(model_proto=self.model_file)

    def encode(self, text: str) -> list[int]:
        return [label for label in self._encoder.encode(text) if label != BLANK]

    def spellings(self, word: str) -> list[list[int]]:
        if not UNSPACED.match(word):
            return [self.encode(word)]
        # After a character that no piece holds, the word is encoded without a space before it.
        return [self.encode(word), self.encode(f"\0{word}")[1:]]

    def frames_needed(self, texts: list[str]) -> np.ndarray:
        return np.fromiter(map(frames_needed, self._encoder.encode(texts)), np.int32)


def labels_of(tokens: Sequence[str]) -> Labels:
    """For a model that comes with only the text of each output after the blank."""
    if not any(token.startswith(" ") and token.strip() for token in tokens):
        return {"characters": list(tokens)}
    pieces = [token.replace(" ", WORD_START) for token in tokens]
    return {"characters": sorted(set("".join(tokens))), "pieces": pieces}


def learn_pieces(texts: Iterable[str], characters: Sequence[str], count: int) -> list[str]:
    """Each character is a piece. There are fewer than `count` if the texts give no more."""
    if count < len(alphabet := set(characters) | {" "}):
        raise InputError(
            f"recipe.text.subwords={count} leaves no room for the {len(alphabet)} characters. "
            "Raise it, or set it to null."
        )
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts, *characters]),
        model_writer=file,
        model_type="bpe",
        vocab_size=count + 1,
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="".join(characters).replace(" ", ""),
        normalization_rule_name="identity",  # recipe.text has done that.
        max_sentence_length=2**20,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return learned.id_to_piece(list(range(1, len(learned))))
