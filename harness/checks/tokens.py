"""How a sequence's targets line up with its input tokens, and what each prediction can see."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks.examples import Example, Input, Target
from harness.checks.finding import Finding
from harness.checks.graph import Graph, upstream
from harness.checks.probe import Probe, ProbeFailed

SHIFTS = 1, 0, 2, -1  # A language model's targets are its inputs, one position on.
MIN_PAIRS = 12  # Of an input and a target that differs from the target before it.
ROUNDING = 8  # Times the precision of the weights.


class Text(NamedTuple):
    """Ids and targets by sample and position. The targets may lack the last position."""

    input: Input
    ids: Tensor
    labels: Tensor
    counts: Tensor  # Whether each target reaches the loss.
    is_time_first: bool

    def is_shifted_by(self, shift: int) -> bool:
        """Whether each target is the input that many positions later."""
        start, end = max(0, -shift), min(self.labels.shape[1], self.ids.shape[1] - shift)
        labels, counts = self.labels[:, start:end], self.counts[:, start:end]
        agrees = labels == self.ids[:, start + shift : end + shift]
        telling = int((counts & agrees & (labels != labels.roll(1, 1))).sum())
        # An end token may be a target alone, with padding in its place among the inputs.
        misses = (counts & ~agrees).sum(1)
        return telling >= max(MIN_PAIRS, 2 * int(misses.sum())) and int(misses.max()) <= 1


def texts_of(example: Example, target: Target) -> Iterator[Text]:
    """Each way in which a loss may have a target for every position of an input."""
    if not (target.classes and target.is_whole):
        return
    for each in (each for each in example.inputs if each.holds_texts):
        for is_time_first in False, True:
            ids = each.rows.T if is_time_first else each.rows
            length, rest = divmod(target.values.numel(), len(ids))
            if not rest and length > 1 and ids.shape[1] - length in (0, 1):
                flat = target.values.flatten()
                labels = flat.view(length, -1).T if is_time_first else flat.view(-1, length)
                yield Text(each, ids, labels, labels.ne(target.ignored), is_time_first)


def alignments(example: Example, target: Target) -> dict[int, Text]:
    """Each shift at which the targets match an input, with the text that matches.

    If several inputs match, the last is kept, because a decoder runs after its encoder.
    """
    texts = list(texts_of(example, target))
    return {shift: text for shift in SHIFTS for text in texts if text.is_shifted_by(shift)}


def misaligned(graph: Graph, example: Example, device: torch.device) -> Iterator[Finding]:
    """A model with one properly shifted loss may have others that look further ahead."""
    found = [(target, alignments(example, target)) for target in example.targets]
    if proper := [(target, texts[1]) for target, texts in found if 1 in texts]:
        yield from _sees_its_targets(graph, *proper[0], device)
        return
    for target, texts in found:
        seen = f"Each target of {target} is the input token"
        if 0 in texts:
            # Equal tensors do not show which of their axes is time.
            same = (text for text in texts_of(example, target) if text.is_shifted_by(0))
            if any(_is_causal(graph, text, device) for text in same):
                yield Finding(
                    "target_shift",
                    f"{seen} at the same position, so the model learns to copy. Shift the targets "
                    "one position on, or the decoder's inputs one back.",
                )
        elif 2 in texts:
            yield Finding(
                "target_shift",
                f"{seen} two positions on, so the targets are shifted twice. The models of "
                "Transformers shift by themselves: pass labels=input_ids.",
            )
        elif -1 in texts and _is_causal(graph, texts[-1], device):
            yield Finding(
                "target_shift",
                f"{seen} before it, which the model has seen already. The shift goes the wrong "
                "way: swap the inputs and the targets.",
            )


def _is_causal(graph: Graph, text: Text, device: torch.device) -> bool:
    """Whether changing a token moves later outputs and no earlier ones.

    This excludes autoencoders, in which a token also reaches earlier outputs, or only its own.
    """
    with suppress(ProbeFailed):
        position, moved = _influence(graph, text, device)
        return bool(moved[position + 1 :].any() and not moved[:position].any())
    return False


def _sees_its_targets(
    graph: Graph, target: Target, text: Text, device: torch.device
) -> Iterator[Finding]:
    if _has_a_bottleneck(target, text):
        return
    with suppress(ProbeFailed):
        position, moved = _influence(graph, text, device)
        if leak := moved[position - 1].item():
            yield Finding(
                "answer_in_input",
                f"The model sees the tokens that it has to predict for {target}: changing token "
                f"{position} of a text moves the output at position {position - 1} by {leak:.2g}. "
                "Give it a causal mask, and no layer that is bidirectional or padded on the right.",
            )


def _has_a_bottleneck(target: Target, text: Text) -> bool:
    """The decoder of a sequence autoencoder is meant to get a summary of the whole text."""
    samples, length = text.ids.shape
    sizes = {n * factor for n in (length - 1, length, length + 1) for factor in (1, samples)}
    learned = (v for v in upstream(target.op.inputs[:1]) if v.from_batch and v.requires_grad)
    return any(
        samples in v.shape and sizes.isdisjoint(v.shape) and max(v.shape) > 1 for v in learned
    )


def _influence(graph: Graph, text: Text, device: torch.device) -> tuple[int, Tensor]:
    """Change one token. Gives its position, and how far each output of its text has moved."""
    layer, length = text.input.layer, text.ids.shape[1]
    is_new = text.ids[:, 1:-1] != text.ids[:, :-2]
    choices = (text.counts[:, : length - 2] & is_new).nonzero()
    call = next(each.call for each in graph.entries if each.call.module is layer).outermost()
    if not (call and len(choices)):
        raise ProbeFailed
    sample, before = choices[len(choices) // 2].tolist()

    def edit(ids: Tensor) -> Tensor:
        if not torch.equal(ids.cpu().long(), text.input.rows):
            return ids  # The layer also embeds an encoder's input.
        changed = ids.clone()
        own = changed.T if text.is_time_first else changed
        own[sample, before + 1] = own[sample, before]
        return changed

    def of_the_text(output: Tensor) -> Tensor:
        if output.shape[:-1] not in (text.input.shape, (text.ids.numel(),)):
            raise ProbeFailed
        return output.reshape(*text.input.shape, -1).select(int(text.is_time_first), sample)

    probe = Probe(call, device)
    usual = of_the_text(probe.output())
    moved = (of_the_text(probe.output_with(layer, edit)) - usual).abs().amax(1)
    # In a mixture of experts, the edit may change which tokens are batched for an expert, and
    # thereby how their outputs are rounded. Changes of that size do not count.
    precision = torch.finfo(next(layer.parameters()).dtype).eps * usual.abs().max()
    noise = 10 * (of_the_text(probe.output()) - usual).abs().max() + ROUNDING * precision
    return before + 1, moved.where(moved > noise, 0)
