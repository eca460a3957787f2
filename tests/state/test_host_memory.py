import gc
import itertools
import traceback
import weakref

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from harness.devices.transfers import pack
from harness.errors import release_frames


@given(st.lists(st.integers(1, 2**20), max_size=30))
def test_packed_tensors_lie_apart_in_blocks_that_the_allocator_need_not_round(sizes):
    blocks, places = pack(sizes)
    assert all(block.bit_count() == 1 for block in blocks)
    spans = sorted((*place, size) for place, size in zip(places, sizes, strict=True))
    assert all(start + size <= blocks[block] for block, start, size in spans)
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(spans))


@pytest.mark.parametrize("name", ["resnet50", "vit_b_16"])
def test_a_snapshot_with_adams_moments_wastes_little(name):
    with torch.device("meta"):
        sizes = 3 * [p.nbytes for p in torchvision.models.get_model(name).parameters()]
    assert sum(1 << (size - 1).bit_length() for size in sizes) > 1.25 * sum(sizes)
    assert sum(pack(sizes)[0]) < 1.02 * sum(sizes)


def test_a_kept_exception_keeps_its_lines_and_no_tensor():
    layer, inputs = torch.nn.Linear(3, 2), []
    layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    gc.disable()
    try:
        try:
            layer(torch.ones(5))
        except RuntimeError as first:
            raise ValueError("wrapped") from first
    except ValueError as error:
        lines = traceback.extract_tb(error.__cause__.__traceback__)
        release_frames(error)
        assert inputs[0]() is None
        assert traceback.extract_tb(error.__cause__.__traceback__) == lines
    finally:
        gc.enable()
