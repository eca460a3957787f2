"""Start a run from another one's weights, also with other classes or characters."""

from pathlib import Path

from harness.errors import InputError
from harness.numerics.optimizers import find_heads
from harness.state.checkpoints import load_trained
from harness.tasks.recipe import Task


def start_from(task: Task, path: Path) -> str:
    """The last layer keeps the rows of the outputs that both runs name. Returns what was done."""
    saved, new_outputs = load_trained(path), list(task.outputs())
    old, own = saved["weights"], task.model.state_dict()
    places = {name: row for row, name in enumerate(saved["outputs"])}
    shared = [(row, places[name]) for row, name in enumerate(new_outputs) if name in places]
    heads = find_heads(task.model, len(new_outputs)) if new_outputs != saved["outputs"] else []
    for name in [*own, *old]:
        first = 1 if name.rpartition(".")[0] in heads else 0  # The head's rows may differ.
        was, now = (list(getattr(w[name], "shape", ())) if name in w else None for w in (old, own))
        if was is None or now is None or was[first:] != now[first:]:
            raise InputError(
                f"init_from={path} is another model: its {name} is {was or 'missing'}, and "
                f"here {now or 'missing'}. Give this run the same model settings."
            )
    for name in own:
        if name.rpartition(".")[0] in heads:
            rows = own[name].clone()
            for row, source in shared:
                rows[row] = old[name][source]
            old[name] = rows
    task.model.load_state_dict(old)
    news = f" {len(new_outputs) - len(shared)} of its {len(new_outputs)} outputs are new."
    return f"Starting from the weights of {path}, step {saved['step']}.{news * bool(heads)}"
