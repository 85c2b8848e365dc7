"""PETSc's binary files. `MatLoad` trusts every index that it reads, so they are checked here first."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from matfree.errors import InputError
from matfree.io.source import Source, checked_sparse, require_room
from matfree.parallel.machine import require_memory

_MATRIX, _VECTOR, _DENSE = 1211216, 1211214, -1  # from petscmat.h and petscvec.h
_ROWS_AT_A_TIME = 2**16
SIGNATURES = tuple(kind.to_bytes(width, "big") for kind in (_MATRIX, _VECTOR) for width in (4, 8))


@dataclass(frozen=True)
class Stored:
    """One object of a file. `entries` is None unless it is a sparse matrix, and `start` is where its data begin."""

    path: Path
    shape: tuple[int, ...]
    entries: int | None
    index_bytes: int
    start: int

    @property
    def end(self) -> int:
        if self.entries is None:
            return self.start + 8 * math.prod(self.shape)
        return self.start + self.index_bytes * (self.shape[0] + self.entries) + 8 * self.entries

    def integers(self, first: int, count: int) -> np.ndarray:
        """Of the row lengths, and the column indices that follow them."""
        offset = self.start + self.index_bytes * int(first)
        return np.fromfile(self.path, f">i{self.index_bytes}", count, offset=offset).astype(np.int64)

    def values(self, first: int = 0, count: int | None = None) -> np.ndarray:
        rest = (math.prod(self.shape) if self.entries is None else self.entries) - first
        return np.fromfile(self.path, ">f8", rest if count is None else count, offset=self.end - 8 * rest).astype(float)


def read_petsc(source: Source) -> Any:
    """The whole object, for SciPy."""
    stored = _find(source)
    require_room(stored.shape, entries=stored.entries)
    if stored.entries is None:
        return stored.values().reshape(stored.shape)
    _check_entries(stored)
    rows = stored.shape[0]
    parts = stored.values(), stored.integers(rows, stored.entries), np.r_[0, np.cumsum(stored.integers(0, rows))]
    return checked_sparse(scipy.sparse.csr_array(parts, shape=stored.shape))


def loadable(source: Source, index_bytes: int, memory: int) -> Path | None:
    """Check a file, a stretch at a time, and return it if `MatLoad` can spread it over ranks with this much memory."""
    stored = _find(source)
    if stored.entries is None or stored.start != 4 * index_bytes or stored.index_bytes != index_bytes:
        return None
    require_memory(24 * stored.entries + 16 * sum(stored.shape), "the matrix", limit=memory)
    return stored.path if _check_entries(stored) else None


def _find(source: Source) -> Stored:
    """Objects have no names, so they are chosen by their place: 1, 2 and so on."""
    objects, position, size = [], 0, source.path.stat().st_size
    with source.path.open("rb") as stream:
        width = 8 if stream.read(4) == bytes(4) else 4
        while position < size:
            stream.seek(position)
            header = stream.read(4 * width)
            kind, *sizes = [*np.frombuffer(header, f">i{width}", len(header) // width).tolist(), *[0] * 4][:4]
            if kind not in (_MATRIX, _VECTOR):
                raise InputError(
                    f"byte {position:,} does not start a PETSc matrix or vector. The file is damaged, or its numbers "
                    "are complex or not in double precision."
                )
            shape, entries = (sizes[:1], None) if kind == _VECTOR else (sizes[:2], sizes[2])
            start = position + width * (2 if kind == _VECTOR else 4)
            stored = Stored(source.path, tuple(shape), None if entries == _DENSE else entries, width, start)
            if stored.end > size or min(*shape, stored.entries or 0) < 0:
                require_room(shape, entries=stored.entries)
                raise InputError(f"the file is cut short: it has {size:,} bytes, and its header needs {stored.end:,}.")
            objects.append(stored)
            position = stored.end
    return objects[int(source.choose([str(place + 1) for place in range(len(objects))], "object")) - 1]


def _check_entries(stored: Stored) -> bool:
    """Refuse lengths, columns and values that are out of range, and tell whether the columns of each row ascend."""
    (rows, columns), seen, ascending = stored.shape, 0, True
    for first in range(0, rows, _ROWS_AT_A_TIME):
        lengths = stored.integers(first, min(_ROWS_AT_A_TIME, rows - first))
        if lengths.min() < 0 or seen + lengths.sum(dtype=float) > (stored.entries or 0):
            raise InputError(f"the file is damaged: the row lengths do not add up to {stored.entries:,} entries.")
        indices = stored.integers(rows + seen, lengths.sum())
        owners = np.repeat(np.arange(first, first + len(lengths)), lengths)
        outside = (indices < 0) | (indices >= columns)
        if outside.any():
            row, column = owners[outside][0], indices[outside][0]
            raise InputError(f"the file is damaged: row {row} has column {column}, but there are {columns} columns.")
        for entry in np.flatnonzero(~np.isfinite(stored.values(seen, len(indices))))[:1]:
            raise InputError(f"the value at index ({owners[entry]}, {indices[entry]}) is not finite.")
        ascending &= bool(np.all((np.diff(indices) > 0) | (np.diff(owners) > 0)))
        seen += len(indices)
    if seen != stored.entries:
        raise InputError(f"the file is damaged: the row lengths do not add up to {stored.entries:,} entries.")
    return ascending
