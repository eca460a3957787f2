"""The samples on a run's page: those that were left out, the suspects, and validation's worst."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from harness.errors import pattern_of
from harness.reporting.page.stored import Row, StoredRun
from harness.tasks.answers import differs

MAX_GROUPS = 12
MAX_OF_A_GROUP = 40
MAX_UNSHOWN_BYTES = 1_500_000  # Of the ids that are only in the table for download.
MEDIA = re.compile(r"data:(image|audio)/(png|jpeg|mpeg);base64,[\w+/=]+", re.ASCII)


class Words(NamedTuple):
    text: str
    differs: bool = False


@dataclass
class Card:
    id: str
    media: str = ""  # A data URL, or nothing.
    label: list[Words] = field(default_factory=list)
    answer: list[Words] = field(default_factory=list)  # The model's.
    remarks: list[str] = field(default_factory=list)
    reason: str = ""  # For the table that the page makes.


@dataclass
class Group:
    reason: str
    facts: list[str]  # What else its samples share.
    cards: list[Card] = field(default_factory=list)
    count: int = 0
    unshown: list[str] = field(default_factory=list)  # As many of the other ids as fit.


@dataclass
class Suspects:
    likely: list[Card]
    count: int  # Of all likely errors.
    following: list[Card]


class Gallery:
    def __init__(self, run: StoredRun, is_speech: bool) -> None:
        self.run = run
        self.is_speech = is_speech

    def left_out(self) -> list[Group]:
        """By their reason, the most common first."""
        rows = list(self.run.rows_of(self.run.folder.quarantine, {"id", "reason"}))
        shared, room = self.run.previews.get("shared", {}), MAX_UNSHOWN_BYTES
        groups = []
        for pattern, members in grouped(rows, [row["reason"] for row in rows]).items():
            first, rest = members[:MAX_OF_A_GROUP], members[MAX_OF_A_GROUP:]
            alike = {row["reason"] for row in members} == {first[0]["reason"]}
            common = re.sub(r"^\S+, line # ", "", pattern).replace("#", "…")
            reason = first[0]["reason"] if alike else common or "Other reasons"
            group = Group(
                reason, shared.get(pattern, []) if members[2:] else [], count=len(members)
            )
            for row in first:
                where = self.run.previews.get("train", {}).get(str(row["id"]), {}).get("where", "")
                remarks = [row.get("path"), where not in row["reason"] and where]
                remarks.append(not alike and row["reason"])
                group.cards.append(self._card(row, remarks, row["reason"]))
            for name in (str(row["id"]) for row in rest):
                room -= len(ascii(name)) + 2
                group.unshown += [name] * (room > 0)
            groups.append(group)
        return groups

    def suspects(self) -> Suspects:
        likely, count, following = self.run.suspects()
        both = (
            [self._card(r, [r["where"], f"score {r['score']}"], "wrong label") for r in rows]
            for rows in (likely, following)
        )
        return Suspects(next(both), count, next(both))

    def blamed(self) -> list[Card]:
        """Those that the post-mortem names."""
        names = self.run.bundle.get("suspects", [])[:MAX_OF_A_GROUP]
        return [self._card({"id": name}, []) for name in names]

    def validation(self) -> list[Row]:
        def card(row: Row) -> Card:
            loss = row.get("loss") is not None and f"loss {row['loss']:.3g}"
            return self._card(row, [row.get("problem"), loss], known=row)

        sets = self.run.previews.get("validation", [])
        return [each | {"worst": list(map(card, each["worst"]))} for each in sets]

    def _card(
        self, row: Row, remarks: list[Any], reason: str = "", known: Row | None = None
    ) -> Card:
        name = str(row["id"])
        known = known or self.run.previews.get("train", {}).get(name, {})
        media = known["media"] if MEDIA.fullmatch(known.get("media", "")) else ""
        card = Card(name, media, remarks=list(filter(None, remarks)), reason=reason)
        label, answer = row.get("label") or known.get("label", ""), row.get("prediction")
        has_answered = bool(answer) or (answer == "" and known.get("is_scored", False))
        if has_answered and self.is_speech:
            card.label, card.answer = _word_differences(label, answer or "")
        elif has_answered:
            card.answer = [Words(answer or "", differs(label, answer))]
        card.label = card.label or [Words(label)] * bool(label)
        return card


def grouped(members: Iterable[Any], reasons: list[str]) -> dict[str, list[Any]]:
    """By the pattern of each one's reason, the most common first. The rare ones share ""."""
    patterns = list(map(pattern_of, reasons))
    groups: dict[str, list[Any]] = {p: [] for p, _ in Counter(patterns).most_common(MAX_GROUPS)}
    for member, pattern in zip(members, patterns, strict=True):
        groups.setdefault(pattern if pattern in groups else "", []).append(member)
    return groups


def _word_differences(label: str, answer: str) -> tuple[list[Words], list[Words]]:
    said, heard = label.split(), answer.split()
    both: tuple[list[Words], list[Words]] = [], []
    for block in Levenshtein.opcodes(said, heard):
        own = said[block.src_start : block.src_end], heard[block.dest_start : block.dest_end]
        for parts, words in zip(both, own, strict=True):
            parts += [Words(" ".join(words), block.tag != "equal")] * bool(words)
    return both[0], both[1] or [Words("")]
