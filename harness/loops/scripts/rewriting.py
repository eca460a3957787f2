"""Compile a user's file so that its steps can be handed to the harness. The file stays as it is.

Each step's statements are copied into a function, with their line numbers. What the loop has just
assigned becomes its arguments, and what the loop reads afterwards is returned. The statements
also stay where they were, and run there whenever the harness does not take the step.
"""

import ast
import copy
import os
import re
from collections.abc import Set
from types import CodeType
from typing import Any, NamedTuple

from harness.loops.scripts import names
from harness.loops.scripts.finding import Finder, Region, Scope, callee, calls_in
from harness.loops.scripts.names import Block, Function, Loop, blocks_of, own_nodes

IMPORT = "import harness.loops.scripts.entry as __harness__"
STEP = "__step__"
TEMPLATE = f"""
{IMPORT}
__taken__ = None
if __harness__.protects({{key!r}}):
    def {STEP}({{parameters}}):
        return __harness__.leave()
    __taken__ = __harness__.take({{key!r}}, {STEP}, {{arguments}})
if __taken__ is None:
    pass
else:
    pass
"""
MAY_TRAIN = re.compile(r"(train|epoch|fit|learn|update|optimi|step|run)\w*$")
IS_COMPILED = re.compile(r"jit|compile|script|vectorize")
COLLECTIVES = re.compile(r"all_?reduce|gather\w*tensor|all_?gather|barrier|broadcast\w*$")
TESTS_FOR_NAN = re.compile("isnan|isfinite|isinf")
REACTS = re.compile(r"\b(break|return|load_state_dict|lr)\b")
LENGTH = re.compile(r"len\(\w+\)|\w+\.(size\(0\)|shape\[0\])")
LOOKS_AT_ITS_SCOPE = {"locals", "globals", "vars", "eval", "exec"}


class Site(NamedTuple):
    """A step in a user's file."""

    key: str  # The file, and the step's number in it.
    file: str
    first_line: int
    last_line: int
    outputs: frozenset[str]  # The variables that the script reads afterwards.
    measured: frozenset[str]  # Those of them that were inputs, and are only asked for their length.
    obstacle: str  # Why it cannot be made a function, if so.
    talks: bool  # Whether it calls a collective.
    meets_its_nans: bool  # Whether its loop does more about a NaN than to skip it or to give up.

    @property
    def name(self) -> str:
        """It stays the same when the file is moved, or lines are added to it."""
        return os.path.basename(self.key)

    def __str__(self) -> str:
        return f"{self.file}:{self.first_line}-{self.last_line}"


def compile_with_sites(source: bytes, file: str) -> tuple[CodeType, list[Site]] | None:
    """None if the file has nothing to do with training."""
    tree = ast.parse(source, file)
    if _imports_the_harness(tree):
        return None
    finder = Finder(tree)
    loops = [loop for scope in finder.scopes for loop in _loops_that_may_train(scope, finder)]
    regions = sorted(finder.regions(), key=lambda region: region.statements[0].lineno)
    if not (loops or regions):
        return None
    lifts = [_Lift(region, f"{file}#{number}", file) for number, region in enumerate(regions)]
    for lift in sorted(lifts, key=lambda lift: -len(lift.region.path)):
        lift.put_in_place()
    tree = _LoopMarker(loops).visit(tree)
    sites = [lift.site for lift in lifts]
    try:
        return _with_own_names(compile(tree, file, "exec", dont_inherit=True)), sites
    except SyntaxError as error:
        obstacle = f"its file cannot be compiled with the step as a function ({error.msg})"
        code = compile(source, file, "exec", dont_inherit=True)
        return code, [site._replace(obstacle=obstacle) for site in sites]


class _Lift:
    """Works out all that it needs at once, since putting one step in place changes the tree."""

    def __init__(self, region: Region, key: str, file: str) -> None:
        self.region = region
        self.statements = statements = region.statements
        scope = list(own_nodes(*region.scope.body))
        inside = set(own_nodes(*statements))
        others = (n for n in scope if isinstance(n, names.Deferred) and n not in inside)
        nested = [node for statement in statements for node in ast.walk(statement)]
        self.globals = names.declared(ast.Global, scope)
        # A function that the step calls may use these, so they have to stay the same variables.
        shared = set().union(*map(names.captured, others), self.globals)
        shared |= names.declared(ast.Nonlocal, [*scope, *nested])
        shared |= names.declared(ast.Global, nested)
        read, assigned = names.flow(statements)[0], names.stored(*statements)
        self.inputs = sorted((read & _assigned_just_before(region)) - shared - {"self", "cls"})
        self.carried = assigned & (read | shared) - set(self.inputs)
        is_open = any(map(_looks_at_its_scope, scope))
        outputs = (assigned - self.carried) & (assigned if is_open else _read_after(region))
        lines = statements[0].lineno, statements[-1].end_lineno or 0
        talks = any(COLLECTIVES.search(callee(call)) for call in calls_in(*statements))
        used = assigned if is_open else _read_after(region, set(filter(_asks_for_a_length, scope)))
        measured = frozenset(outputs.intersection(self.inputs) - used)
        obstacle = _obstacle_in(nested)
        meets = any(map(_meets_a_nan, own_nodes(region.path[0].statement)))
        self.site = Site(key, file, *lines, frozenset(outputs), measured, obstacle, talks, meets)
        self.body = copy.deepcopy(statements)

    def put_in_place(self) -> None:
        if self.site.obstacle:
            return
        parameters, first = ", ".join(self.inputs), self.statements[0]
        arguments = "{" + ", ".join(f"{name!r}: {name}" for name in self.inputs) + "}"
        text = TEMPLATE.format(key=self.site.key, parameters=parameters, arguments=arguments)
        code: Any = _parse(text, first)
        exits = _Exits()
        function, outcome = code[2].body[0], code[3]
        function.body[:0] = [*_parse(self._declarations(), first), *map(exits.visit, self.body)]
        lines = [f"if {n!r} in __taken__: {n} = __taken__[{n!r}]" for n in self.site.outputs]
        lines += (f"if {word!r} in __taken__: {_Exits.REPEAT[word]}" for word in exits.found)
        outcome.body = self.statements
        outcome.orelse = _parse("\n".join(lines), first)
        block = self.region.path[-1].block
        start = block.index(first)
        block[start : start + len(self.statements)] = code

    def _declarations(self) -> str:
        is_a_module = isinstance(self.region.scope, ast.Module)
        kinds = {
            n: "global" if is_a_module or n in self.globals else "nonlocal" for n in self.carried
        }
        kinds |= dict.fromkeys(self.globals, "global")
        return "\n".join(f"{kind} {name}" for name, kind in sorted(kinds.items()))


class _Exits(ast.NodeTransformer):
    """A statement that leaves the step is made by its caller instead."""

    REPEAT = {"break": "break", "continue": "continue", "return": "return __taken__['return']"}  # noqa: RUF012

    def __init__(self) -> None:
        self.found: set[str] = set()
        self._loops = 0

    def visit(self, node: Any) -> Any:
        word = type(node).__name__.lower()
        if word == "return" or (word in self.REPEAT and not self._loops):
            self.found.add(word)
            leave: Any = _parse(f"return __harness__.leave({word!r})", node)[0]
            leave.value.args += filter(None, [getattr(node, "value", None)])
            return leave
        if isinstance(node, Loop):
            self._loops += 1
            node.body = list(map(self.visit, node.body))
            self._loops -= 1
            node.orelse = list(map(self.visit, node.orelse))
            return node
        return node if isinstance(node, names.Deferred) else self.generic_visit(node)


class _LoopMarker(ast.NodeTransformer):
    """The harness has to know when training ends, before the script saves or tests its model."""

    def __init__(self, loops: list[ast.stmt]) -> None:
        self.loops = set(loops)

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if node not in self.loops:
            return node
        code: Any = _parse(f"{IMPORT}\nwith __harness__.loop(): pass", node)
        code[1].body = [node]
        return code


def _loops_that_may_train(scope: Scope, finder: Finder) -> list[ast.stmt]:
    """The loops that may train. A step may be in another file, so callees' names count too."""
    nodes = list(own_nodes(*scope.body))
    if isinstance(scope, Function):
        is_compiled = any(IS_COMPILED.search(ast.unparse(each)) for each in scope.decorator_list)
        if is_compiled or scope.name == "forward" or any(map(_suspends, nodes)):
            return []

    def may_train(*repeated: ast.AST) -> bool:
        return any(MAY_TRAIN.search(callee(call)) for call in calls_in(*repeated))

    found: list[ast.stmt] = []
    for node in nodes:
        if isinstance(node, Loop):
            found += [node] if finder.trains(node) or may_train(*node.body) else []
        elif isinstance(node, ast.Assign | ast.Expr | ast.Return):
            inner = (each for each in own_nodes(node) if isinstance(each, names.Comprehension))
            found += [node] if may_train(*inner) else []
    return found


def _assigned_just_before(region: Region) -> set[str]:
    """In the same pass of the loop, or in the same call of a function that takes one step."""
    path, scope = region.path, region.scope
    sure = names.parameters_of(scope) if isinstance(scope, Function) and not region.top else set()
    # A loop further out may give a batch on which this one takes several steps.
    outer = (level.statement for level in path[: region.top])
    sure = sure.union(*(names.bound_by_the_head(each) for each in outer if isinstance(each, Loop)))
    for depth in range(region.top, len(path)):
        around = path[depth - 1].statement if depth else None
        block, at = path[depth]
        if around and block is blocks_of(around)[0]:
            sure |= names.bound_by_the_head(around)
        sure = names.flow(block[:at], sure)[1]
    return sure


def _read_after(region: Region, skip: Set[ast.AST] = frozenset()) -> set[str]:
    """The variables that the script may read after the step.

    Each enclosing block is analysed separately, because it may be left early, and so its
    assignments cannot be relied on to hide a later read.
    """
    *outer, (block, _) = region.path
    following = [block[region.stop :]]
    for block, at in outer:
        around = block[at]
        following += block[at + 1 :], *blocks_of(around)[1:]
        following += [[around]] if isinstance(around, Loop | ast.Try) else []
    return set().union(*(names.flow(each, skip=skip)[0] for each in following))


def _meets_a_nan(node: ast.AST) -> bool:
    if not (isinstance(node, ast.If) and TESTS_FOR_NAN.search(ast.unparse(node.test))):
        return False
    reaction = "\n".join(map(ast.unparse, [*node.body, *node.orelse]))
    return bool(REACTS.search(reaction))


def _asks_for_a_length(node: ast.AST) -> bool:
    is_short = isinstance(node, ast.Call | ast.Subscript) and len(list(ast.walk(node))) < 10
    return is_short and bool(LENGTH.fullmatch(ast.unparse(node)))


def _obstacle_in(nodes: list[ast.AST]) -> str:
    if any(map(_suspends, nodes)):
        return "it yields or awaits"
    calls = (node for node in nodes if isinstance(node, ast.Call))
    own = (c for c in calls if _looks_at_its_scope(c) or (callee(c) == "super" and not c.args))
    return next((f"it calls {callee(call)}()" for call in own), "")


def _suspends(node: ast.AST) -> bool:
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.AsyncFor | ast.AsyncWith)


def _looks_at_its_scope(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and callee(node) in LOOKS_AT_ITS_SCOPE):
        return False
    return not (callee(node) == "vars" and node.args)


def _imports_the_harness(tree: ast.Module) -> bool:
    modules = [n.module or "" for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    modules += (a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names)
    return any(module.partition(".")[0] == "harness" for module in modules)


def _parse(text: str, place: Any) -> Block:
    """Code that stands on the first line of `place`."""
    tree = ast.parse(text)
    node: Any
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = place.lineno
        node.col_offset = node.end_col_offset = place.col_offset
    return tree.body


def _with_own_names(code: CodeType) -> CodeType:
    """A log record or a warning from a step names the function that it was written in."""

    def renamed(inner: Any) -> Any:
        if not isinstance(inner, CodeType):
            return inner
        if inner.co_name == STEP:
            inner = inner.replace(co_name=code.co_name, co_qualname=code.co_qualname)
        return _with_own_names(inner)

    return code.replace(co_consts=tuple(map(renamed, code.co_consts)))
