"""How close today's numbers must be to those of the release.

The tolerance comes from running every scenario as other CPUs would, on one and on two threads:

    ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2
    ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2

No loss moved by more than 1e-4 of its value, and the tolerance is ten times that. An LR that is
10% higher moves each loss curve by 5e-3 or more.
"""

import pytest
import torch

TOLERANCE = 1e-3
# These move in jumps: a suspect's score is rounded, and the others count right answers.
COARSE = ("score", "accuracy", "macro_f1", "map", "recall/", "wer", "cer")
COARSE_TOLERANCE = 0.02

needs_the_same_dropout = pytest.mark.skipif(
    not torch.backends.mkl.is_available(), reason="without MKL, torch draws other dropout masks"
)
VISION_RECIPES = ["vision", "vision_multilabel"]
RECIPES = ["ctc_speech", *VISION_RECIPES]
RECIPES_TO_TRAIN = [pytest.param("ctc_speech", marks=needs_the_same_dropout), *VISION_RECIPES]


def assert_matches(now, then, place="result", name=""):
    """Floats may differ by the tolerance, and a record may have gained fields. Little else may."""
    if isinstance(then, dict):
        for key in then:
            assert_matches(now[key], then[key], f"{place}.{key}", key)
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_matches(*pair, f"{place}[{index}]", name)
    elif name == "extra_steps":  # Diagnosis may get cheaper, or take a few more experiments.
        assert now <= then + 20, place
    elif isinstance(then, float):
        slack = COARSE_TOLERANCE if name.startswith(COARSE) else 1e-6
        assert now == pytest.approx(then, rel=TOLERANCE, abs=slack), place
    else:
        assert now == then, place


# The presets have improved since. These overrides give a new run those of the release.
_IMAGES = ["recipe.images.alternate_flip=false"]
_AUGMENT = "silence_s=0", "by_length=false", "stretch=0.15", "warp=0.08", "time_masks_per_s=1"
FORMER_TRAINING = {
    "ctc_speech": [
        *("recipe.consistency=0", "model.dropout=0.15", "optim.name=adamw", "schedule=cosine"),
        *(f"recipe.augment.{setting}" for setting in _AUGMENT),
    ],
    "vision": _IMAGES,
    "vision_multilabel": _IMAGES,
}
# Besides, for a run that has no LR of its own and no `init_from` to take these from.
FORMER_START = {
    "ctc_speech": ["recipe.features.normalise=clip", "model.conv_layers=0", "optim.lr=6e-3"],
    "vision": ["model.activation=relu"],
    "vision_multilabel": ["model.activation=relu"],
}
