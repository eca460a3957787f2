"""Find the statements of a file that make a training step, from their syntax alone.

A step reaches from the first statement that its loss depends on to its last update. Fetching the
batch stays before it. A wrong guess does no harm: `protect` finds out what may be run again.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.loops.scripts import names
from harness.loops.scripts.names import Block, Function, Loop, blocks_of, own_nodes

Scope = ast.Module | Function

BACKWARD, UPDATE = "backward", "update"
BOTH = {BACKWARD, UPDATE}
# These match the lower-case text of what is called.
UPDATES = re.compile(r"(opt|scaler|adam|sgd)[^.]*\.step$")
OTHER_STEPS = re.compile(r"(sched|lr|env|prof|ema|bar)[^.]*\.step$")
TIDIES_UP = re.compile(r"\.zero_grad$|scaler\.update$|\.data\.clamp_$")
FETCHES = re.compile(r"(^|\.)(next|iter)$|(get|load|next|fetch)_?batch$")
MAY_FETCH = re.compile(r"(batch|sample)\w*$")
CONVERTS = re.compile(r"\.(to|cuda|float|long)$")
COLLECTS = re.compile(r"\.(append|extend|update)$")
EDITS_WEIGHTS = re.compile(r"\.data(\.\w+_\(| [-+*/]?= )")
ACCUMULATES = re.compile(r"accumulate|no_\w*sync")


class Level(NamedTuple):
    """A place in a block."""

    block: Block
    at: int

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.at]


@dataclass
class Region:
    scope: Scope
    path: list[Level]  # From the scope's own block down to the step's first statement.
    stop: int  # In the last of those blocks.
    top: int  # The level of the loop's body, or 0 for a function that takes one step.

    @property
    def statements(self) -> Block:
        block, start = self.path[-1]
        return block[start : self.stop]


def callee(call: ast.Call) -> str:
    return ast.unparse(call.func).lower()


def calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [node for node in own_nodes(*nodes) if isinstance(node, ast.Call)]


class Finder:
    def __init__(self, tree: ast.Module) -> None:
        self.functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
        self.scopes: list[Scope] = [tree, *self.functions]
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        self._has_an_optimizer = any(map(_is_an_update, calls))
        self._roles: dict[str, set[str]] = {}  # Of the file's functions, by their names.
        for _ in range(3):  # One such function may call another.
            roles = ((each.name, self._roles_of(*each.body)) for each in self.functions)
            self._roles = {name: own for name, own in roles if own}

    def regions(self) -> Iterator[Region]:
        for scope in self.scopes:
            found = list(self._in_loops(scope, scope.body, []))
            yield from found
            if not found and isinstance(scope, Function) and self._roles_of(*scope.body) == BOTH:
                yield self._region(scope, scope.body, [], names.parameters_of(scope))

    def trains(self, loop: Loop) -> bool:
        """Whether it takes steps, itself or in a loop inside it."""
        return self._roles_of(*loop.body, through_loops=True) == BOTH

    def _in_loops(self, scope: Scope, block: Block, path: list[Level]) -> Iterator[Region]:
        for at, statement in enumerate(block):
            here = [*path, Level(block, at)]
            for inner in blocks_of(statement):
                yield from self._in_loops(scope, inner, here)
            if isinstance(statement, Loop) and self._roles_of(*statement.body) == BOTH:
                yield self._region(scope, statement.body, here, names.bound_by_the_head(statement))

    def _roles_of(self, *statements: ast.stmt, through_loops: bool = False) -> set[str]:
        """Whether these statements run a backward pass, an update, or both.

        An inner loop that does both is a training loop of its own, and counts only with
        `through_loops`.
        """
        roles: set[str] = set()
        for statement in statements:
            inner = [each for block in blocks_of(statement) for each in block]
            own = self._roles_of(*inner, through_loops=through_loops)
            if isinstance(statement, Loop) and own == BOTH and not through_loops:
                continue
            roles |= own
            for call in () if inner else calls_in(statement):
                roles |= self._roles_of_a_call(call)
            roles |= {UPDATE} if self._updates_by_hand(statement) else set()
        return roles

    def _roles_of_a_call(self, call: ast.Call) -> set[str]:
        text = callee(call)
        if text.endswith("backward"):
            return {BACKWARD} | self._roles.get(_local_name(call.func), set())
        if _is_an_update(call):  # It may be given a closure.
            return {UPDATE}.union(*(self._roles.get(_local_name(a), ()) for a in call.args))
        if text.endswith("scaler") and any("optim" in ast.unparse(each) for each in call.args):
            return BOTH  # The scalers of timm and of the programs that copy it do both.
        return self._roles.get(_local_name(call.func), set())

    def _updates_by_hand(self, statement: ast.stmt) -> bool:
        """A loop may also move an input along its gradient, which is no training."""
        is_over_weights = isinstance(statement, ast.For) and "param" in ast.unparse(statement.iter)
        if not (is_over_weights or not (self._has_an_optimizer or blocks_of(statement))):
            return False
        nodes = list(own_nodes(statement))
        writes = (n for n in nodes if isinstance(n, ast.AugAssign) or _subtracts_in_place(n))
        return any(".grad" in ast.unparse(write) for write in writes)

    def _region(self, scope: Scope, block: Block, path: list[Level], given: set[str]) -> Region:
        """`block` has the whole step, and is `given` these variables each time."""
        top, inside = len(path), given | names.stored(*block)
        paired = _paired_indices(block)
        while len(parts := self._parts_of(block)) == 1 and (inner := self._inner(block[parts[0]])):
            path, block = [*path, Level(block, parts[0])], inner
        stop = parts[-1] + 1
        while stop < len(block) and _tidies_up(block[stop]):
            stop += 1
        region = Region(scope, [*path, Level(block, parts[0])], stop, top)
        needed: set[str] = set()
        for depth in reversed(range(top, len(region.path))):
            block, end = (block, stop) if depth == len(path) else path[depth]
            for at in reversed(range(end)):
                statement = block[at]
                if _fetches(statement, inside, paired):
                    needed -= names.stored(statement)
                elif _changed_by(statement) & needed:
                    read, assigned = names.flow([statement])
                    needed = (needed - assigned) | read | _attributes(statement, ast.Load)
                    _extend(region, depth, at)
                needed |= self._needed_by_its_backward(statement)
        block, start = region.path[-1]
        while start and (_tidies_up(block[start - 1]) or _edits_weights(block[start - 1])):
            start -= 1
        _extend(region, len(region.path) - 1, start)
        return region

    def _parts_of(self, block: Block) -> list[int]:
        """The positions of the block's statements that run a backward pass or an update.

        An inner loop that only repeats updates, as for a GAN's critic, belongs to the step too.
        """
        own = [at for at, statement in enumerate(block) if self._roles_of(statement)]
        loops = ((at, loop) for at, each in enumerate(block) for loop in own_nodes(each))
        repeats = (at for at, loop in loops if _only_repeats(loop) and self.trains(loop))  # type: ignore[arg-type]
        return sorted({*own, *repeats})

    def _inner(self, statement: ast.stmt) -> Block | None:
        """Its one block that has the step, unless the statement itself belongs to that."""
        blocks = [block for block in blocks_of(statement) if self._roles_of(*block)]
        items = statement.items if isinstance(statement, ast.With) else []
        is_a_part = isinstance(statement, Loop) or any(
            ACCUMULATES.search(ast.unparse(item)) for item in items
        )
        return blocks[0] if len(blocks) == 1 and not is_a_part else None

    def _needed_by_its_backward(self, statement: ast.stmt) -> set[str]:
        """A function that computes its own loss needs nothing that is computed before it."""
        calls = [call for call in calls_in(statement) if BACKWARD in self._roles_of_a_call(call)]
        if not calls:
            return set()
        if blocks_of(statement) or not all(map(self._makes_its_loss, calls)):
            return names.flow([statement])[0] | _attributes(statement, ast.Load)
        return names.mentioned(*(call.func for call in calls))

    def _makes_its_loss(self, call: ast.Call) -> bool:
        for function in (each for each in self.functions if each.name == _local_name(call.func)):
            backwards = (c for c in calls_in(*function.body) if callee(c).endswith("backward"))
            return not names.mentioned(*backwards) & names.parameters_of(function) - {"self"}
        return False


def _extend(region: Region, depth: int, at: int) -> None:
    block, start = region.path[depth]
    if depth < len(region.path) - 1:
        region.stop = start + 1
        while region.stop < len(block) and _tidies_up(block[region.stop]):
            region.stop += 1
    region.path[depth:] = [Level(block, min(at, start))]


def _local_name(function: ast.expr) -> str:
    """Other objects' methods may have the same names as this file's functions."""
    return ast.unparse(function).removeprefix("self.")


def _is_an_update(call: ast.Call) -> bool:
    text = callee(call)
    is_a_step = text.endswith(".step") and not OTHER_STEPS.search(text)
    return is_a_step and bool(UPDATES.search(text) or not (call.args or call.keywords))


def _subtracts_in_place(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and callee(node).endswith((".add_", ".sub_"))


def _tidies_up(statement: ast.stmt) -> bool:
    texts = [text for text in map(callee, calls_in(statement)) if not text.endswith("parameters")]
    return bool(texts) and all(map(TIDIES_UP.search, texts))


def _edits_weights(statement: ast.stmt) -> bool:
    return bool(EDITS_WEIGHTS.search(ast.unparse(statement)))


def _only_repeats(node: ast.AST) -> bool:
    if not (isinstance(node, ast.For) and ast.unparse(node.iter).startswith("range(")):
        return False
    return not names.stored(node.target) & names.flow(node.body)[0]


def _changed_by(statement: ast.stmt) -> set[str]:
    """The variables and attributes that it assigns, or the containers that it fills."""
    items = (node for node in own_nodes(statement) if isinstance(node, ast.Subscript))
    filled = [item.value for item in items if isinstance(item.ctx, ast.Store)]
    calls = (call for call in calls_in(statement) if COLLECTS.search(callee(call)))
    filled += (call.func.value for call in calls if isinstance(call.func, ast.Attribute))
    return names.stored(statement) | _attributes(statement, ast.Store) | {*map(ast.unparse, filled)}


def _attributes(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    """Such as `self.loss`."""
    nodes = (node for node in own_nodes(statement) if isinstance(node, ast.Attribute))
    return {ast.unparse(node) for node in nodes if isinstance(node.ctx, use)}


def _paired_indices(block: Block) -> set[str]:
    """The indices that select from two containers, as from inputs and from their labels."""
    owners: dict[str, set[str]] = {}
    for node in own_nodes(*block):
        if isinstance(node, ast.Subscript) and names.mentioned(node.slice):
            owners.setdefault(ast.unparse(node.slice), set()).add(ast.unparse(node.value))
    return {index for index, own in owners.items() if len(own) > 1}


def _fetches(statement: ast.stmt, inside: set[str], paired: set[str]) -> bool:
    """Whether it only gets a batch. The loop assigns the variables `inside`."""

    def is_a_batch(value: ast.expr) -> bool:
        if isinstance(value, ast.Tuple):
            return all(map(is_a_batch, value.elts))
        if isinstance(value, ast.Subscript):
            return ast.unparse(value.slice) in paired and not names.mentioned(value.value) & inside
        if not isinstance(value, ast.Call):
            return False
        if isinstance(value.func, ast.Attribute) and CONVERTS.search(callee(value)):
            return is_a_batch(value.func.value)
        is_independent = not names.mentioned(value) & inside - {"self"}
        text = callee(value)
        return bool(FETCHES.search(text) or (is_independent and MAY_FETCH.search(text)))

    values = [node.value for node in own_nodes(statement) if isinstance(node, ast.Assign)]
    return bool(values) and all(map(is_a_batch, values))
