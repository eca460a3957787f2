"""Synthetic text from a small grammar, for the character-level language models.

A model can learn the spelling, the word order, which nouns go with which verbs, and that a verb
agrees with its subject. Each word is still a random choice, so the best loss is well above zero.
"""

import random
import string

import torch
from torch import Tensor

ALPHABET = "\n ,." + string.ascii_lowercase
ADJECTIVES = ["old", "young", "quiet", "clever", "hungry", "lazy", "brave", "small", "grumpy"]
PLACES = ["river", "market", "bridge", "garden", "castle", "forest", "harbour", "village"]
# Each topic has its own subjects, verbs and objects.
TOPICS = [
    ("farmer baker sailor cook", "sell weigh pack want", "apple onion melon lemon"),
    ("poet judge clerk teacher", "read sign fold print", "letter book poem report"),
    ("dog raven otter badger", "hunt follow smell spot", "rabbit beetle frog lizard"),
    ("smith mason builder miner", "lift mend drop paint", "hammer ladder wheel bucket"),
]


def noun_phrase(rng: random.Random, nouns: str, plural: bool) -> str:
    words = [rng.choice(["the", "some", "two", "many"] if plural else ["the", "one", "this"])]
    if rng.random() < 0.5:
        words.append(rng.choice(ADJECTIVES))
    return " ".join([*words, rng.choice(nouns.split()) + ("s" if plural else "")])


def clause(rng: random.Random) -> str:
    subjects, verbs, objects = rng.choice(TOPICS)
    plural = rng.random() < 0.5
    words = [noun_phrase(rng, subjects, plural)]
    if rng.random() < 0.3:
        words += [rng.choice(["near", "from", "behind"]), "the", rng.choice(PLACES)]
    words.append(rng.choice(verbs.split()) + ("" if plural else "s"))
    words.append(noun_phrase(rng, objects, rng.random() < 0.5))
    return " ".join(words)


def generate(sentences: int, seed: int = 0) -> str:
    rng = random.Random(seed)
    lines = []
    for _ in range(sentences):
        line = clause(rng)
        if rng.random() < 0.3:
            line += f", {rng.choice(['and', 'but', 'while'])} {clause(rng)}"
        lines.append(line + ".\n")
    return "".join(lines)


def splits(sentences: int = 3000, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The text as indices into ALPHABET: nine tenths for training and one tenth held out."""
    ids = torch.tensor([ALPHABET.index(char) for char in generate(sentences, seed)])
    cut = len(ids) * 9 // 10
    return ids[:cut], ids[cut:]


if __name__ == "__main__":
    print(generate(10), end="")
