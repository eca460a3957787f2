"""What a checkpoint knows of its quarantined samples, so that users may delete or repair them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from harness.data.samples import Draw, Samples, checksums, digests_of
from harness.data.source import BatchSource

DATA = "the training data"  # The key of the samples' checksums in a run's identity.


class SetAside(TypedDict):
    index: int
    id: str | int
    label: str
    entry: Any  # What `Samples.entry` gives.


def describe(samples: Samples, index: int) -> str:
    """As JSON, since a checkpoint takes long to load many small objects."""
    entry = samples.entry(index)
    return json.dumps(
        SetAside(index=index, id=samples.id(index), label=samples.label(index), entry=entry),
        default=str,
    )


def read_notes(path: Path) -> dict[int, str]:
    """What `describe` gave as each sample was quarantined. A damaged line is passed over."""
    notes = {}
    with suppress(OSError):
        for line in path.read_text(errors="replace").splitlines():
            with suppress(ValueError, TypeError):
                if SetAside.__annotations__.keys() == set(note := json.loads(line)):
                    notes[int(note["index"])] = line
    return notes


def with_later_ones(checkpoint: Mapping[str, Any], notes: Path) -> dict[str, Any]:
    """The checkpoint, plus the notes on samples that were quarantined after it was saved.

    After a kill, quarantine.jsonl can list samples that no checkpoint knows of.
    """
    own = {json.loads(line)["index"]: line for line in checkpoint.get("set_aside", ())}
    return {**checkpoint, "set_aside": list((read_notes(notes) | own).values())}


def stored_in(checkpoint: Mapping[str, Any]) -> list[SetAside]:
    return sorted(map(json.loads, checkpoint.get("set_aside", ())), key=lambda each: each["index"])


def differs_only_in_those(samples: Samples, checkpoint: Mapping[str, Any]) -> bool:
    """Whether the samples are the checkpoint's, but for the quarantined ones' ids and labels."""
    was, now = checkpoint["identity"].get(DATA), checksums(samples)
    if was == now or not checkpoint.get("set_aside"):
        return was == now
    former = {each["index"]: (each["id"], each["label"]) for each in stored_in(checkpoint)}

    def listing() -> Iterator[tuple[str | int, str]]:
        return (former.get(index, pair) for index, pair in enumerate(samples.listing()))

    return list(was.values()) == [len(samples), *digests_of(listing())]


def readable(source: BatchSource, step: int, indices: Iterable[int]) -> list[int]:
    """Those that load and are finite. Healing finds any other fault again."""
    sound = []
    for index in indices if source.samples else ():
        with suppress(Exception):
            source.sample(step, Draw(index, None))  # In a worker first, which it may crash.
            assert source.samples is not None
            source.samples.inspect(index)
            sound.append(index)
    return sound
