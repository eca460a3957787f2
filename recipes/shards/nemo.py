"""NeMo's tarred sets: audio_N.tar holds the clips, and one manifest their transcripts."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness.config import DataConfig
from harness.data.tables import Record, read_table

from ..listing import GROUP_COLUMNS, Entry, column_names
from . import parts, tar
from .finding import NEMO_MANIFEST

PATH, SHARD = ("audio_filepath",), ("shard_id",)


def manifest_beside(shard: Path) -> Path | None:
    """Each time that shards are added to a set, it gets a manifest with a higher version."""
    found = shard.parent.glob(f"{NEMO_MANIFEST}*.json")
    return max(found, key=lambda path: (len(path.name), path.name), default=None)


def entries(
    shards: dict[Path, str], manifest: Path, is_selection: bool, data: DataConfig
) -> Iterator[Entry]:
    """`shards` has each one's name. In a selection, the rows of other shards are passed over."""
    by_number = {re.sub(r"^.*_0*(?=\d)", "", shard.stem): shard for shard in shards}
    groups = column_names(data.columns.group, GROUP_COLUMNS)
    records = read_table(manifest, PATH, data.encoding)
    for number, own in itertools.groupby(records, _shard_number):
        if shard := by_number.get(number):
            name, (members, damage) = shards[shard], tar.contents(shard, data)
        elif is_selection and number:
            continue
        else:
            name, members = f"audio_{number}.tar" if number else manifest.name, []
            damage = "its shard is missing" if number else "the row has no shard_id"
        by_name = {member.name: member for member in members if not member.is_cut}
        by_stem = {os.path.splitext(name)[0]: member for name, member in by_name.items()}
        for record in own:
            key = record.text(PATH) or str(record.line)
            # Further segments of one recording are listed as NAME-sub1.wav, and so on.
            whole = re.sub(r"-sub\d+(?=\.\w+$)", "", key)
            member = by_name.get(key) or by_name.get(whole)
            # A set that was made with --force_codec stores x.flac, and still lists x.wav.
            for stem in (os.path.splitext(name)[0] for name in (key, whole)):
                member = member or by_stem.get(stem)
            yield Entry(
                record,
                f"{name}/{key}",
                str(shard or manifest),
                record.text(groups) or "",
                f"{manifest.name}, line {record.line}",
                "" if member else record.problem or damage or f"{name} does not hold it",
                record.column(PATH),
                parts.in_tar(member.offset, member.size) if member else parts.in_tar(0, 0),
            )


def _shard_number(record: Record) -> str:
    return (record.text(SHARD) or "").removesuffix(".0")  # pandas may have made it a float.
