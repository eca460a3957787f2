"""Samples that stay out of a run: reading a list of them, and describing them."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from harness.data.samples import Samples
from harness.data.source import BatchSource
from harness.data.tables import read_table
from harness.errors import InputError, pattern_of
from harness.healing.incidents import Cause, IncidentLog
from harness.healing.overrides import Overrides


def read_exclusions(
    path: Path, samples: Samples, encoding: str | None
) -> dict[int, tuple[int, str]]:
    """Each sample that a table lists by `id`, with its `step` (or 0) and its `reason`."""
    excluded: dict[int, tuple[int, str]] = {}
    is_ours = (
        path.suffix == ".jsonl"
    )  # A quarantine.jsonl is UTF-8, whatever the data's tables are.
    records = list(read_table(path, ("id",), None if is_ours else encoding))
    listed = {(record.text(("id",)) or "").removeprefix("'") for record in records}
    indices: dict[str, list[int]] = {}
    for index in range(len(samples)):
        if (name := str(samples.id(index))).removeprefix("'") in listed:
            indices.setdefault(name, []).append(index)
    for record in records:
        name, step = record.text(("id",)) or "", record.text(("step",)) or "0"
        name = name if name in indices else name.removeprefix("'")  # Our CSV files add one.
        if name not in indices:
            problem = record.problem or f"{name!r} is not a training sample's id"
            raise record.error(f"{problem}. Correct or remove the line.")
        if not step.isdecimal():
            raise record.error(f"step {step!r} is not a whole number.")
        for index in indices[name]:
            excluded.setdefault(index, (int(step), record.text(("reason",)) or "excluded"))
    if len(excluded) == len(samples):
        raise InputError(f"{path} excludes every training sample. Check data.exclude.")
    return excluded


def name_samples(source: BatchSource, indices: Iterable[int]) -> str:
    """Such as "2 samples (a.flac, b.flac)"."""
    samples = list(indices)
    shown = [_name(source, sample) for sample in samples[:3]] + ["..."] * (len(samples) > 3)
    return f"{len(samples)} sample{'s' * (len(samples) != 1)} ({', '.join(shown)})"


def _name(source: BatchSource, sample: int) -> str:
    if isinstance(name := source.id(sample), str):
        return name
    return f"index {name}: {file}" if (file := source.file(sample)) else f"index {name}"


def in_common(source: BatchSource, reasons: Mapping[int, str], log: IncidentLog) -> str:
    """What bad samples share, beginning with their most common reason."""
    patterns = {sample: pattern_of(text) for sample, text in reasons.items()}
    pattern, count = Counter(patterns.values()).most_common(1)[0]
    sample = next(s for s, p in patterns.items() if p == pattern)
    share = "All" if count == len(reasons) else f"{count} of them"
    facts = [f"{share} fail like sample {source.id(sample)}: {reasons[sample]}"]
    return ". ".join(fact.rstrip(".") for fact in facts + shared_by(source, {*reasons}, log)) + "."


def shared_by(source: BatchSource, bad: set[int], log: IncidentLog) -> list[str]:
    """A class that these samples share, and a size, folder or type that the rest lack."""
    facts, total = [], len(source.samples or ())
    others = [i for i in range(0, total, total // 1000 + 1) if i not in bad]
    if len(bad) > 1:
        facts += [*_class_in_common(source, bad, log), *_size_in_common(source, bad)]
    bad_files = [file for file in map(source.file, bad) if file]
    other_files = [file for file in map(source.file, others) if file]
    if bad_files and other_files:
        folder = Path(os.path.commonpath([file.parent for file in bad_files]))
        if _are_rare_enough([file.is_relative_to(folder) for file in other_files]):
            facts.append(f"All are in {folder}")
        suffix, *more = {file.suffix for file in bad_files}
        if suffix and not more and _are_rare_enough([f.suffix == suffix for f in other_files]):
            facts.append(f"All are {suffix} files")
    return facts


def _are_rare_enough(have_it: list[bool]) -> bool:
    """What nearly all samples have says nothing about the bad ones."""
    return sum(have_it) <= 0.9 * len(have_it)


def _class_in_common(source: BatchSource, bad: Collection[int], log: IncidentLog) -> Iterator[str]:
    """The label that all bad samples share, taken from the data set or else from the incidents."""
    labels = {source.samples.label(sample) for sample in bad} if source.samples else {""}
    if labels == {""}:
        evidence = (each["evidence"] for each in log.incidents if "classes" in each["evidence"])
        known = dict(
            pair for e in evidence for pair in zip(e["samples"], e["classes"], strict=True)
        )
        labels = {", ".join(map(str, known.get(source.id(sample), ()))) for sample in bad}
    if len(labels) == 1 and (label := labels.pop()):
        yield f"All have the label {label}"


def _size_in_common(source: BatchSource, bad: Collection[int]) -> Iterator[str]:
    if source.sizes is not None:
        own = source.sizes[list(bad)]
        low, high = np.quantile(source.sizes, [0.25, 0.75])
        if own.min() > 0 and (own.max() < low or own.min() > high):  # Zero is unknown.
            yield f"All are among the {'shortest' if own.max() < low else 'longest'} quarter"


def describe_left_out(source: BatchSource, overrides: Overrides, log: IncidentLog) -> list[str]:
    """For the end of a run: the data that it has not trained on."""
    lines = []
    if reasons := {s: overrides.quarantine[s][1] for s in source.distinct(overrides.quarantine)}:
        how = "for good" if source.samples else "each time"
        first, *others = reasons.values()
        why = in_common(source, reasons, log) if others else f"{first.rstrip('.')}."
        lines.append(f"{name_samples(source, reasons)}, {how}. {why}")
    causes = (
        Cause.BAD_BATCH,
        Cause.FRAGILE_OP,
        Cause.OUTSIDE_STATE,
        Cause.OUT_OF_MEMORY,
        Cause.UNKNOWN,
    )
    if steps := overrides.left_out.keys():
        incidents = (i for i in log.incidents if i["step"] in steps and i["cause"] in causes)
        counts = Counter(f"{each['symptom'].rstrip('.')} ({each['cause']})" for each in incidents)
        count = sum(map(len, overrides.left_out.values()))
        usual = f", most often for {counts.most_common(1)[0][0]}" if counts else ""
        if all(map(source.is_a_batch, itertools.chain(*overrides.left_out.values()))):
            lines.append(f"{count} whole batches{usual}.")
        else:
            lines.append(f"{count} samples, each from one of {len(steps)} steps{usual}.")
    if skipped := overrides.skipped_steps:
        lines.append(f"{len(skipped)} whole steps of bad stretches, from step {min(skipped)}.")
    return lines
