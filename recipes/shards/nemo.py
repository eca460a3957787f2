"""NeMo's tarred sets: audio_N.tar holds the clips, and one manifest their transcripts."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from harness.config import DataConfig
from harness.data.tables import read_table

from ..listing import GROUP_COLUMNS, Entry, column_names
from . import parts, tar
from .finding import NEMO_MANIFEST
from .records import lost_samples

PATH, SHARD = ("audio_filepath",), ("shard_id",)


def manifest_beside(shard: Path) -> Path | None:
    """Each time that shards are added to a set, it gets a manifest with a higher version."""
    found = shard.parent.glob(f"{NEMO_MANIFEST}*.json")
    return max(found, key=lambda path: (len(path.name), path.name), default=None)


def entries(shards: dict[Path, str], manifest: Path, data: DataConfig) -> Iterator[Entry]:
    """`shards` has each one's name. The manifest's rows for other shards are passed over."""
    by_number = {re.sub(r"^.*_0*(?=\d)", "", shard.stem): shard for shard in shards}
    groups, torn = column_names(data.columns.group, GROUP_COLUMNS), {}
    records = read_table(manifest, PATH, data.encoding)
    for number, own in itertools.groupby(records, lambda record: record.text(SHARD)):
        if number is None:
            for record in own:
                problem = record.problem or "the row has no shard_id"
                where = f"{manifest.name}, line {record.line}"
                yield lost_samples(manifest, where, problem)._replace(record=record)
        elif shard := by_number.get(number):
            members, torn[shard] = tar.contents(shard, data)
            by_name = {member.name: member for member in members if not member.is_cut}
            for record in own:
                key = record.text(PATH) or ""
                # Further segments of one recording are listed as NAME-sub1.wav, and so on.
                member = by_name.get(key) or by_name.get(re.sub(r"-sub\d+(?=\.\w+$)", "", key))
                yield Entry(
                    record,
                    f"{shards[shard]}/{key}",
                    str(shard),
                    record.text(groups) or "",
                    f"{manifest.name}, line {record.line}",
                    "" if member else torn[shard] or f"{shards[shard]} does not hold it",
                    record.column(PATH),
                    parts.in_tar(member.offset, member.size) if member else parts.in_tar(0, 0),
                )
