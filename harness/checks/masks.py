"""Special tokens: padding that is trained on, an end that is not, and a flood of unknown words."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from harness.checks.examples import Example, Input, Target, padding_of
from harness.checks.finding import Finding
from harness.checks.graph import CHECKED
from harness.checks.tokens import Text, alignments, texts_of

MIN_TEXTS = 32
PADDING_SHARE = 0.1  # Of the targets.
EMPTY_SHARE = 0.5  # Of the texts.
MIN_TOKENS = 500
FLOOD = 0.4  # The commonest token of a real text, a space, stays below half of that.
MIN_VOCABULARY = 24
# Sizes of byte vocabularies. These have no unknown token, and their ids may be pixel values.
BYTES = range(256, 261)


def masking(series: list[tuple[Example, Target]], model: nn.Module) -> Iterator[Finding]:
    """`series` has the targets of one loss, step by step."""
    target, tally = series[0][1], _Tally(_declared(model, "pad_token_id"))
    shifted = next(filter(None, (alignments(*pair).get(1) for pair in series)), None)
    for example, each in series:
        if texts := [text for text in texts_of(example, each) if _is_like(text, shifted)]:
            tally.add(texts[-1 if shifted else 0], example, bool(shifted))
    if tally.texts < MIN_TEXTS or not tally.labels:
        return
    if (share := tally.padding / tally.labels.total()) > PADDING_SHARE and target.is_plain:
        yield Finding(
            "targets",
            f"{share:.0%} of the targets of {target} are padding. That flatters the loss, and "
            "dilutes the real targets. Set those labels to -100, or give the loss an ignore_index.",
            # A model that is not causal may have to predict where its output ends.
            is_mistake=bool(shifted) or series[0][0].attention_mask is not None,
        )
    if shifted and tally.empty > EMPTY_SHARE * tally.texts:
        yield Finding(
            "targets",
            f"{tally.empty} of the first {tally.texts} texts have no target at {target}: all their "
            "labels are masked. Check whether truncation to the maximum length cuts answers off.",
        )
    ends = [end for end in _declared(model, "eos_token_id") if end < target.classes]
    if shifted and ends and not any(tally.labels[end] for end in ends):
        seen = f"The end token (eos, id {ends[0]}) is never a target of {target}"
        if masked := sum(tally.attended[end] for end in ends):
            yield Finding(
                "targets",
                f"{seen}, although {masked} are among the attended inputs. So the model never "
                "learns to stop. A collator masks it if it doubles as padding: give the tokenizer "
                "a pad token of its own.",
            )
        elif 4 * tally.padded > tally.texts:  # Otherwise they may be pieces of a longer text.
            advice = "So the model never learns to stop. Append it to each text."
            yield Finding("targets", f"{seen} in {tally.texts} padded texts. {advice}")


def _is_like(text: Text, shifted: Text | None) -> bool:
    if shifted is None:
        return not text.is_time_first and text.labels.shape == text.ids.shape
    return text.input.layer is shifted.input.layer and text.is_time_first == shifted.is_time_first


class _Tally:
    def __init__(self, pads: list[int]) -> None:
        self._pads = pads
        self.texts = 0
        self.empty = 0  # The texts without a target.
        self.padded = 0  # Those with several targets, which stop before the batch does.
        self.padding = 0  # The targets at positions that are padding.
        self.labels: Counter[int] = Counter()
        self.attended: Counter[int] = Counter()  # The last token that each text attends to.

    def add(self, text: Text, example: Example, is_shifted: bool) -> None:
        ids, counts, mask = text.ids, text.counts, example.attention_mask
        # With an encoder before it, the mask is the encoder's.
        if mask is not None and mask.shape == ids.shape and text.input is example.inputs[0]:
            is_padding = ~mask
            self.attended.update(ids[mask & (mask.flip(1).cumsum(1).flip(1) == 1)].tolist())
        else:
            own = getattr(text.input.layer, "padding_idx", None)
            is_padding = padding_of(ids) & (ids == next(iter(self._pads), own))
        # With left padding, the last pad position predicts the first real token, so its target does
        # not count as padding.
        if is_shifted:
            is_padding[:, :-1] &= is_padding[:, 1:].clone()
        self.texts += len(ids)
        self.empty += int((~counts.any(1)).sum())
        is_short = ~counts[:, -2:].any(1) | is_padding[:, 0]
        self.padded += int((is_short & (counts.sum(1) > 1)).sum())
        self.padding += int((counts & is_padding[:, : counts.shape[1]]).sum())
        self.labels.update(text.labels[counts].tolist())


def _declared(model: nn.Module, name: str) -> list[int]:
    """The ids that a model of Transformers has under this name, if it can generate."""
    found: list[object] = []
    for module in model.modules():
        if generation := vars(module).get("generation_config"):
            for config in vars(module).get("config"), generation:
                ids = getattr(config, name, None)
                found += ids if isinstance(ids, list) else [ids]
    return [each for each in found if type(each) is int]


def unknown_tokens(examples: list[Example]) -> Iterator[Finding]:
    """A vocabulary that does not fit the texts turns most of them into a single id."""
    streams: dict[str, Counter[int]] = {}
    for example in examples:
        for each in (each for each in example.inputs if _may_be_unknown(each, example)):
            counts = streams.setdefault(f"tokens that {each.name} receives", Counter())
            counts.update(_without_padding(each.rows).tolist())
        for target in (target for target in example.targets if target.op.name in CHECKED):
            if target.op.inputs[0].shape[-1] >= MIN_VOCABULARY // 2:
                streams.setdefault(f"labels of {target}", Counter()).update(target.counted.tolist())
    for name, counts in streams.items():
        if counts.total() >= MIN_TOKENS:
            ((token, count),) = counts.most_common(1)
            if count > FLOOD * counts.total():
                yield Finding(
                    "inputs",
                    f"{count / counts.total():.0%} of the {name} are id {token}, apart from "
                    "padding. If that is the unknown token, the vocabulary does not fit the texts: "
                    "check the tokenizer, the case and the language.",
                )


def _may_be_unknown(each: Input, example: Example) -> bool:
    size = getattr(each.layer, "num_embeddings", 0)
    if not (each.holds_texts and size >= MIN_VOCABULARY and size not in BYTES):
        return False
    # A model that fills masked tokens in has a target from its vocabulary at each position.
    return each is example.inputs[0] and not any(
        abs(target.classes - size) <= 2
        and any(texts_of(example, target))
        and not alignments(example, target)
        for target in example.targets
    )


def _without_padding(ids: Tensor) -> Tensor:
    """The ids without padding, which may be on the left or the right of either axis."""
    views = ids, ids.T, ids.flip(1), ids.T.flip(1)
    kept = [view[~(padding_of(view) & (view == view[:, -1].mode().values))] for view in views]
    return min(kept, key=len)
