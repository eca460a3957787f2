"""Put back the rows of quarantined samples that the user has deleted since.

They stay in quarantine. The split, the classes and every batch then are what they were.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.data.packed import Packed, Rows

# Never store or restore these fields. They can hold a shell command, and a checkpoint must not be
# able to run one.
NO_FILE = {"file": "", "part": ()}


def entry_of(rows: Rows[Any], index: int) -> dict[str, Any]:
    corpus, own = rows.locate(index)
    row = {key: value for key, value in corpus[own]._asdict().items() if key not in NO_FILE}
    after = corpus[own - 1].id if own else None
    return {"corpus": rows.pieces().index(corpus), "after": after, "row": row}


def with_deleted(rows: Rows[Any], entries: Sequence[dict[str, Any]]) -> Rows[Any]:
    """Each goes back behind the training sample that came before it."""
    present = (
        {each["row"]["id"] for each in entries}.intersection(row.id for row in rows)
        if entries
        else set()
    )
    gone = {each["after"]: each["row"] for each in entries if each["row"]["id"] not in present}
    if not gone:
        return rows
    kind = type(rows[0])

    def following(name: str | None) -> Iterator[Any]:
        while fields := gone.pop(name, None):
            plain = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
            yield (row := kind(**plain | NO_FILE))
            name = row.id

    def merged() -> Iterator[Any]:
        yield from following(None)
        for row in rows:
            yield row
            yield from following(row.id)

    return Packed(kind, merged())
