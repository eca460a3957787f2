import itertools
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.numerics.ctc import frames_needed
from harness.numerics.kernels import KernelLog


def brute_force(logits, target, blank):
    """-log of the summed probability of every alignment that collapses to the target."""
    log_probs = logits.log_softmax(-1)
    scores = [
        log_probs[range(len(path)), path].sum()
        for path in itertools.product(range(logits.shape[1]), repeat=len(logits))
        if [label for label, _ in itertools.groupby(path) if label != blank] == target
    ]
    return -torch.stack(scores).logsumexp(0) if scores else logits.new_tensor(math.inf)


@given(st.data(), st.integers(0, 2), st.integers(0, 1000))
def test_values_and_gradients_match_a_sum_over_all_alignments(data, blank, seed):
    label = st.sampled_from([c for c in range(3) if c != blank])
    samples = data.draw(
        st.lists(st.tuples(st.integers(1, 4), st.lists(label, max_size=3)), min_size=1, max_size=3)
    )
    torch.manual_seed(seed)
    logits = torch.randn(4, len(samples), 3, dtype=torch.float64, requires_grad=True)
    frames, targets = zip(*samples, strict=True)
    flat = torch.tensor([label for target in targets for label in target], dtype=torch.long)

    ours = harness.ctc_loss(logits, flat, frames, [len(t) for t in targets], blank, "none")
    true = torch.stack([brute_force(logits[:n, i], t, blank) for i, (n, t) in enumerate(samples)])

    torch.testing.assert_close(ours, true)
    expected = true[true.isfinite()].sum() + 0 * logits.sum()
    torch.testing.assert_close(*(torch.autograd.grad(x, logits)[0] for x in (ours.sum(), expected)))


@pytest.fixture
def case():
    torch.manual_seed(0)
    return torch.randn(6, 2, 5), torch.tensor([[1, 2, 2], [3, -1, -1]]), [6, 4], [3, 1]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_logits_and_log_probabilities_both_match_torch(case, reduction):
    logits, *rest = case
    expected = F.ctc_loss(logits.log_softmax(-1), *rest, reduction=reduction)
    for given_values in (logits, logits.log_softmax(-1)):
        torch.testing.assert_close(harness.ctc_loss(given_values, *rest, 0, reduction), expected)


def test_repeats_need_a_frame_between_them():
    assert frames_needed([1, 1, 2, 2, 2]) == 8


def test_an_infeasible_sample_never_reaches_the_kernel(case, monkeypatch):
    logits, targets, _, lengths = case
    batches, kernel = [], F.ctc_loss
    monkeypatch.setattr(F, "ctc_loss", lambda x, *a, **k: batches.append(x) or kernel(x, *a, **k))
    assert harness.ctc_loss(logits, targets, [3, 4], lengths) == math.inf
    assert batches[0].shape[1] == 1
    dropped = harness.ctc_loss(logits, targets, [3, 4], lengths, infeasible="drop")
    assert dropped == harness.ctc_loss(logits[:, 1:], targets[1:], [4], [1])


def test_nan_in_padding_and_minus_infinity_leave_the_gradient_finite(case):
    logits, *rest = case
    logits[5, 1] = math.nan
    logits[0, 0, 4] = -math.inf
    harness.ctc_loss(logits.requires_grad_(), *rest).backward()
    assert logits.grad.isfinite().all()


def test_half_precision_is_computed_in_fp32(case):
    assert harness.ctc_loss(case[0].bfloat16(), *case[1:]).dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([[1, 2, 2], [0, 0, 0]])}, "sample 1 .* the blank"),
        ({"targets": torch.tensor([[1, 5, 2], [1, 0, 0]])}, "sample 0 .* outside the 5 classes"),
        ({"targets": torch.ones(2, 3)}, "integer targets"),
        ({"targets": torch.ones(5).long()}, "do not fit target_lengths"),
        ({"input_lengths": [7, 4]}, "after subsampling"),
        ({"input_lengths": [6.0, 4.0]}, "must be 2 integers"),
        ({"logits": torch.zeros(2, 6, 5)}, r"\[frames, batch, classes\]"),
        ({"blank": 5}, "blank=5"),
        ({"backend": "cudnn"}, "on cpu, not on a CUDA device"),
    ],
)
def test_bad_arguments_are_named(case, change, message):
    names = "logits", "targets", "input_lengths", "target_lengths"
    with pytest.raises(ValueError, match=message):
        harness.ctc_loss(**dict(zip(names, case, strict=True)) | change)


def test_the_kernel_is_announced_once(case, caplog):
    with caplog.at_level(logging.INFO), KernelLog().active():
        harness.ctc_loss(*case)
        harness.ctc_loss(*case)
    assert caplog.messages == [
        "CTC kernel: native, because the logits are on cpu, not on a CUDA device."
    ]
