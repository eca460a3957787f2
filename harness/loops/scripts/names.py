"""Which variables some statements read and assign. Where it is unsure, it takes a name as read."""

import ast
from collections.abc import Iterable, Iterator, Set

Block = list[ast.stmt]
Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While
Deferred = Function | ast.Lambda | ast.GeneratorExp | ast.ClassDef  # Their code may run later.
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp


def own_nodes(*nodes: ast.AST) -> Iterator[ast.AST]:
    """These and all below them, without the insides of functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, Deferred):
            yield from own_nodes(*ast.iter_child_nodes(node))


def blocks_of(statement: ast.stmt) -> list[Block]:
    if isinstance(statement, Deferred):
        return []
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = (getattr(c, name, None) for c in clauses for name in ("body", "orelse", "finalbody"))
    return [block for block in fields if block]


def parameters_of(function: Function | ast.Lambda) -> set[str]:
    return {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}


def mentioned(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def stored(*nodes: ast.AST) -> set[str]:
    """The names that these may assign or delete, in their own scope."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, Comprehension | ast.GeneratorExp):
            names |= {each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)}
        else:  # A definition, a handler or a pattern has its name as a text.
            names |= {getattr(node, field, None) or "" for field in ("name", "rest")} - {""}
            names |= set() if isinstance(node, Deferred) else stored(*ast.iter_child_nodes(node))
    return names


def declared(kind: type[ast.Global | ast.Nonlocal], nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def captured(node: ast.AST) -> set[str]:
    """The names that a function or a class may take from the scope around it."""
    if isinstance(node, ast.ClassDef):
        return set().union(*map(captured, ast.iter_child_nodes(node)))
    own: set[str] = set()
    if isinstance(node, Function):
        own = parameters_of(node) | stored(*node.body)
    inside = list(ast.walk(node))
    outer = declared(ast.Global, inside) | declared(ast.Nonlocal, inside)
    return (mentioned(node) - own) | outer


def flow(
    block: Iterable[ast.stmt], assigned: Set[str] = frozenset(), skip: Set[ast.AST] = frozenset()
) -> tuple[set[str], set[str]]:
    """The names that may be read before they are assigned, and those that end up assigned."""
    read: set[str] = set()
    sure = set(assigned)
    for statement in block:
        read |= _read_by_the_head(statement, skip) - sure
        given = sure | bound_by_the_head(statement)
        inner = [flow(each, given, skip) for each in blocks_of(statement)]
        read = read.union(*(names for names, _ in inner))
        if not inner:
            sure = given
        elif isinstance(statement, ast.With) or (isinstance(statement, ast.If) and inner[1:]):
            sure = set.intersection(*(names for _, names in inner))
        elif isinstance(statement, ast.Try):  # Its body ends, or one of its handlers does.
            sure = set.intersection(*(names for _, names in inner[: len(statement.handlers) + 1]))
        sure -= stored(*(node for node in own_nodes(statement) if isinstance(node, ast.Delete)))
    return read, sure


def bound_by_the_head(statement: ast.stmt) -> set[str]:
    """What a statement is sure to assign, before any block of its own."""
    if isinstance(statement, Function | ast.ClassDef):
        return {statement.name}
    targets: list[ast.expr] = []
    if isinstance(statement, ast.With):
        targets = [item.optional_vars for item in statement.items if item.optional_vars]
    elif isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.For) or (
        isinstance(statement, ast.AnnAssign) and statement.value
    ):
        targets = [statement.target]
    return stored(*targets)


def _read_by_the_head(statement: ast.stmt, skip: Set[ast.AST]) -> set[str]:
    if isinstance(statement, Function):
        return captured(statement) | mentioned(statement.args)
    names = mentioned(statement.target) if isinstance(statement, ast.AugAssign) else set()
    in_a_block = {each for block in blocks_of(statement) for each in block}
    waiting: list[ast.AST] = [statement]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        children = ast.iter_child_nodes(node)
        waiting += (each for each in children if not (each in in_a_block or each in skip))
    return names
