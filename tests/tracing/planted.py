"""Planted bugs. Each is the head of a model, and the line to blame ends in `# here`."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import harness

BUGS = {}


def planted(pattern, phase):
    def register(function):
        BUGS[function.__name__] = function, pattern, phase
        return function

    return register


class Model(nn.Module):
    def __init__(self, bug):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(6, 6)
        self.bug = bug

    def forward(self, x):
        return self.bug(self.linear(x), self)


@planted("fully_masked_row", "forward")
def softmax_over_a_masked_row(h, model):
    mask = torch.zeros_like(h, dtype=torch.bool)
    mask[2] = True
    scores = h.masked_fill(mask, -math.inf)
    weights = F.softmax(scores, dim=-1)  # here
    return weights * h


@planted("domain_edge", "forward")
def log_of_zero(h, model):
    p = h.relu()
    surprise = -torch.log(p)  # here
    return p * surprise


@planted("domain_edge", "forward")
def sqrt_of_a_negative(h, model):
    return h.sqrt()  # here


@planted("domain_edge", "backward")
def distance_to_itself(h, model):
    squares = (h[:, None] - h[None]).square().sum(-1)
    distances = squares.sqrt()  # here
    return distances.mean(1)


@planted("domain_edge", "forward")
def fractional_power_of_a_negative(h, model):
    return h**1.5  # here


@planted("domain_edge", "backward")
def fractional_power_of_zero(h, model):
    zeros = h - h.detach()
    return zeros.pow(0.3)  # here


@planted("domain_edge", "backward")
def acos_at_one(h, model):
    cosine = h / h.detach()
    angle = torch.acos(cosine)  # here
    return angle + 1


@planted("division_by_zero", "forward")
def normalising_a_zero_vector(h, model):
    zeros = h * 0
    return zeros / zeros.norm(dim=1, keepdim=True)  # here


@planted("std_of_one_element", "forward")
def std_of_one_element(h, model):
    spread = h[:, :1].std(dim=1, keepdim=True)  # here
    return h / (spread + 1e-5)


@planted("nan_in_unused_branch", "forward")
def where_with_a_nan_branch(h, model):
    roots = h.sqrt()  # here
    return torch.where(h > 0, roots, h)


@planted("exp_overflow", "forward")
def handmade_softmax(h, model):
    e = (h * 500).exp()  # here
    return e / e.sum(1, keepdim=True)


@planted("fp16_overflow", "forward")
def fp16_product(h, model):
    large = (h * 1000).half()
    scores = large @ large.T  # here
    return scores.float().softmax(-1)


@planted("bce_on_probabilities", "forward")
def bce_on_a_sum_of_probabilities(h, model):
    p = h.sigmoid() + h.softmax(1) * 3
    return F.binary_cross_entropy(p, torch.ones_like(p), reduction="none")  # here


@planted("infeasible_ctc", "forward")
def torch_ctc_with_repeats(h, model):
    log_probs = h.expand(3, -1, -1).log_softmax(-1)
    targets, lengths = torch.ones(len(h), 3).long(), torch.full((len(h),), 3)
    return F.ctc_loss(log_probs, targets, lengths, lengths, reduction="none")  # here


@planted("infeasible_ctc", "forward")
def our_ctc_with_repeats(h, model):
    targets, lengths = torch.ones(len(h), 3).long(), torch.full((len(h),), 3)
    return harness.ctc_loss(h.expand(3, -1, -1), targets, lengths, lengths)  # here


@planted("weights_changed_outside_optimizer", "forward")
def weights_scaled_in_place(h, model):
    model.linear.weight.data.mul_(1e30)  # here
    return model.linear(h).square()


@planted("fully_masked_row", "forward")
def a_harmless_nan_comes_first(h, model):
    shown = h.detach().log().nan_to_num(0)
    scores = h + torch.full_like(h, -math.inf)
    return scores.log_softmax(1) + shown  # here


@planted("domain_edge", "backward")
def handmade_layer_norm_of_a_constant_row(h, model):
    flat = h[:, :1].expand(-1, 4)
    centred = flat - flat.mean(1, keepdim=True)
    spread = centred.square().mean(1, keepdim=True).sqrt()  # here
    return centred / (spread + 1e-5)


@planted("nan_in_unused_branch", "backward")
def where_around_a_log_of_zero(h, model):
    p = h.relu() + 0 * h
    logs = torch.log(p)  # here
    return torch.where(p > 0, logs, 0.0)


@planted("arithmetic_on_mask", "forward")
def entropy_of_masked_logits(h, model):
    log_p = h.masked_fill(torch.arange(6) == 5, -math.inf).log_softmax(1)
    p = log_p.exp()
    return -(p * log_p).sum(1)  # here


@planted("division_by_zero", "forward")
def cross_entropy_with_every_target_ignored(h, model):
    targets = torch.full((len(h),), -100)
    return F.cross_entropy(h, targets)  # here


@planted("fp16_overflow", "backward")
def fp16_gradient_of_a_reciprocal(h, model):
    small = (h.sigmoid() * 1e-3).half()
    inverse = small.reciprocal()  # here
    return inverse.float() * 100
