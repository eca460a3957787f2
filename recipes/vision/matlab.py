"""MATLAB's files, in which older image corpora keep their labels."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.data.tables import Header, Record
from harness.errors import InputError, describe, import_extra


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    loadmat = import_extra("scipy.io", "matlab").loadmat
    try:
        content = loadmat(path, squeeze_me=True)
    except Exception as error:
        raise InputError(f"Cannot read {path} ({describe(error)}). Save it with -v7.") from None
    return {name: value for name, value in content.items() if isinstance(value, np.ndarray)}


def tables_in(path: Path) -> Iterator[list[Record]]:
    """A struct array is a table, and so are the vectors that have one length."""
    tables: dict[object, dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in read_arrays(path).items():
        if array.ndim == 1:
            fields = {field: array[field] for field in array.dtype.names or ()}
            tables[name if fields else len(array)] |= fields or {name: array}
    for columns in tables.values():
        header = Header(tuple(columns), unit="row")
        rows = enumerate(zip(*columns.values(), strict=True), 1)
        yield [
            Record(path, n, header, dict(zip(columns, map(_text, row), strict=True)))
            for n, row in rows
        ]


def _text(cell: object) -> str:
    return str(cell).removesuffix(".0") if np.ndim(cell) == 0 else ""  # type: ignore[arg-type]
