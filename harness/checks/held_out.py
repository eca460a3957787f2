"""Tell a validation from the other things that a program runs its model for.

A loop may also score its training data, draw samples or let an agent act. Only its names say which.
"""

import linecache
import re
import sys
import traceback
from collections.abc import Collection, Hashable
from functools import cache

from harness.process.code_owners import owner_of
from harness.state.found.places import as_number
from harness.state.found.walk import callers_variables
from harness.tasks.metric_names import known_mode

# The functions in which the harness, Lightning and Transformers validate, each with the local
# variable that identifies the current validation set.
TRAINERS = {
    "_validate": "",
    "validation_step": "dataloader_idx",
    "evaluation_loop": "metric_key_prefix",
}
_DATA = "_?(loader|set|data|ds|dl|iter|batch|loss|acc)"
HELD_OUT = re.compile(rf"(?<![a-z])(val|valid|test)(?![a-z])|validat|(val|test|dev){_DATA}")
TRAINED_ON = re.compile(rf"train(ing)?{_DATA}|_train(?![a-z])|train_[xy](?![a-z])|['\"]train['\"]")
METRIC = re.compile(
    r"(?!.*(best|min|max|prev|last|total|sum|running))(.*_)?(e?val|valid\w*|test|dev)_?\w+"
)


def users_lines() -> list[tuple[str, int]]:
    """Those that are running now, the innermost first."""
    frames = traceback.walk_stack(sys._getframe(1))
    lines = ((frame.f_code.co_filename, line) for frame, line in frames)
    return [(file, line) for file, line in lines if owner_of(file) == "user"]


def validation_set(around_training: Collection[tuple[str, int]]) -> Hashable | None:
    """A key for the validation set that the caller is scoring, or None if it is not validating.

    The lines in `around_training` are ignored. They enclose the training too, as a call of
    `train_and_test(model)` does, so their names do not indicate a validation.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (variable := TRAINERS.get(frame.f_code.co_name)) is not None:
            return str(frame.f_locals.get(variable)) if variable else ""
    lines = [line for line in users_lines() if line not in around_training]
    for depth, line in enumerate(lines):
        if (is_held_out := _is_held_out(*line)) is not None:
            return tuple(lines[depth:]) if is_held_out else None
    return None


@cache
def _is_held_out(file: str, number: int) -> bool | None:
    """By this line, or else by the header of the loop around it. None if neither says."""
    line = _code(file, number)
    for text in line.partition("=")[0], line, _loop_header(file, number):
        if bool(held_out := HELD_OUT.search(text)) != bool(TRAINED_ON.search(text)):
            return bool(held_out)
    return None


def _code(file: str, number: int) -> str:
    return linecache.getline(file, number).partition("#")[0].rstrip().lower()


def _loop_header(file: str, number: int) -> str:
    depth = sys.maxsize
    for line in filter(None, (_code(file, each) for each in range(number, 0, -1))):
        if (indent := len(line) - len(line.lstrip())) < depth:
            depth = indent
            if line.lstrip().startswith(("for ", "def ")) or not depth:
                return line if line.lstrip().startswith("for ") else ""
    return ""


def scores_in_variables() -> dict[str, float]:
    """The numbers that a user's loop keeps under names such as `val_loss`."""
    named = (each for each in callers_variables() if METRIC.fullmatch(each.path.lower()))
    scores = {}
    for each in (each for each in named if known_mode(each.path)):
        if type(each.value) is list:
            scores[each.path] = as_number(each.value[-1] if each.value else None)
        elif as_number(each.value) != 0:  # A sum is often set to zero for the next epoch.
            scores[each.path] = as_number(each.value)
    return scores
