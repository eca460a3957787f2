"""A sample's prediction and score are those that it gets alone."""

from dataclasses import replace

import pytest
import torch

from harness.config import DataConfig
from harness.step.scoring import Scorer
from tests.helpers import NARROW_SPEECH, TINY_VISION, built, clip, write_manifest
from tests.recipes.test_pretrained import wav2vec2


def assert_independent(*options):
    corpus, task = built(*options)
    for weight in task.model.parameters():  # A new norm's bias is zero, which hides a leak.
        weight.data += 0.1 * torch.randn_like(weight)
    together = Scorer(task, torch.device("cpu"), "fp32", DataConfig(batch_size=8))
    alone = replace(together, data=DataConfig(batch_size=1))
    for method in (task.predict, task.score):
        found = (each.rows(corpus.valid, range(8), method) for each in (together, alone))
        for ours, own in zip(*found, strict=True):
            assert ours.pop("prediction") == own.pop("prediction")
            numbers = [{k: v for k, v in r.items() if not isinstance(v, str)} for r in (ours, own)]
            torch.testing.assert_close(*numbers, atol=1e-4, rtol=1e-4)


def clips():
    write_manifest("uneven.jsonl", [clip(f"u{n}.wav", "a b", 0.4 + n * 0.11) for n in range(8)])
    return "data.train=uneven.jsonl", "data.valid=uneven.jsonl"


@pytest.mark.parametrize("model", ["conv_bilstm", "conformer"])
def test_speech(model):
    assert_independent(f"model={model}", *NARROW_SPEECH, *clips())


@pytest.mark.parametrize("config", [{}, {"feat_extract_norm": "layer"}], ids=["no mask", "mask"])
def test_wav2vec2(config):
    assert_independent(*wav2vec2(**config)[1], *clips())


@pytest.mark.parametrize("recipe", ["vision", "vision_multilabel"])
def test_images(recipe):
    assert_independent(f"recipe={recipe}", *TINY_VISION)
