"""The checks that need the data of several steps, and what they keep for later ones."""

import math
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from harness.checks import inputs, masks, relation, targets
from harness.checks.examples import Example, Target
from harness.checks.finding import Finding
from harness.checks.graph import Graph, Op
from harness.checks.relation import Guess, Pairs

MAX_VALUES = 2**22  # That are kept, of all steps together.
MAX_LAYERS = 4


class FirstSteps:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.layers: set[nn.Module] = set()  # Those that receive the data.
        self._losses: set[tuple[str, str, int]] = set()  # Those that train, by name and line.
        self._examples: list[Example] = []
        self._room = MAX_VALUES
        self._batch: list[weakref.ref[Tensor]] = []
        self._reuses_batches = False  # As a loop does that takes several steps on each.

    @property
    def wants_more(self) -> bool:
        return bool(self.layers) and self._room > 0

    def begin(self, graph: Graph, ops: list[Op]) -> Example:
        """From a step that was recorded whole. `ops` are those on which its loss depends."""
        used = {value for op in ops for value in op.inputs}
        graph.entries = [each for each in graph.entries if each.value in used][:MAX_LAYERS]
        self.layers = {each.call.module for each in graph.entries}
        # A target that is computed, as a teacher's output is, is none of the data's.
        given = (op for op in graph.supervised if op in ops and not op.inputs[1].from_weights)
        self._losses = {_key(op) for op in given if op.inputs[1].from_batch}
        return self.add(graph)

    def add(self, graph: Graph) -> Example:
        # A loss in a loop over positions or scales is represented by its first call.
        firsts = {_key(op): op for op in reversed(graph.supervised) if _key(op) in self._losses}
        graph.entries = [each for each in graph.entries if each.call.module in self.layers]
        del graph.entries[MAX_LAYERS:]
        example = Example.of(graph, list(firsts.values())[::-1])
        self._examples.append(example)
        self._room -= example.size
        self._reuses_batches |= any(ref() is new for ref in self._batch for new in graph.batch)
        # A step that is given no batch may reuse one unnoticed, so assume that it does.
        self._reuses_batches |= not graph.batch
        self._batch = list(map(weakref.ref, graph.batch))
        return example

    def judge(self, step_losses: Sequence[float]) -> tuple[list[Finding], Guess | None]:
        """Also gives the guess that the model has to beat, if it learns from a single loss."""
        examples = self._examples
        by_loss: dict[tuple[str, str, int], list[tuple[Example, Target]]] = {}
        for example in examples:
            for target in example.targets:
                by_loss.setdefault(_key(target.op), []).append((example, target))
        found, guess = list(self._of_the_inputs(examples)), None
        for series in by_loss.values():
            target, pairs = series[0][1], Pairs.of(series)
            found += targets.never_counted(series)
            found += targets.sorted_by_class(series)
            found += masks.masking(series, self.model)
            found += relation.copied_column(pairs, target) if pairs else ()
            if any(math.isclose(target.loss, loss, rel_tol=1e-4) for loss in step_losses):
                guess = Guess.of(series, pairs)
        return found, guess

    def close(self) -> None:
        self._examples = []
        self._room = 0

    def _of_the_inputs(self, examples: list[Example]) -> Iterator[Finding]:
        if examples:
            yield from inputs.blank_inputs(examples)
            yield from masks.unknown_tokens(examples)
        if not self._reuses_batches:
            yield from inputs.repeated_batches(examples)


def _key(op: Op) -> tuple[str, str, int]:
    return op.name, op.site.file, op.site.line
