"""Embeddings as one matrix in a .npy file, and a list that says whose each row is."""

from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.tasks import Task
from shoal.jobs.sinks.formats import JsonLines, Rows
from shoal.jobs.sources.items import Id

FLOAT = np.dtype("<f4")
# NumPy pads a header less, so this start tells Shoal's file from one that was saved over it.
HEADER_BYTES = 246
START = npy.magic(1, 0) + HEADER_BYTES.to_bytes(2, "little")


class Npy(JsonLines):
    """An item that failed is a row of NaN, so that the others keep their places.

    An encoded row is its line of the list, and then its vector.
    """

    appends = False

    def __init__(self, task: Task) -> None:
        if not isinstance(task, Embed):
            raise InputError(
                f"a .npy file holds embeddings: for {task.name}, use .jsonl, .parquet or .npz"
            )

    def encode(self, id: Id, fields: Mapping[str, Any]) -> bytes:
        if "error" in fields:
            return super().encode(id, fields)
        place = {name: value for name, value in fields.items() if name != "embedding"}
        return super().encode(id, place) + np.asarray(fields["embedding"], FLOAT).tobytes()

    def decode(self, row: bytes) -> dict[str, Any]:
        return super().decode(row.partition(b"\n")[0])

    def write(self, file: IO[bytes], rows: Rows) -> None:
        count, sizes = 0, set()
        for row in rows():
            count += 1
            sizes.add(len(_vector(row)))
        if len(sizes - {0}) > 1:
            raise ShoalError("the embeddings differ in length, so they need a .npz file")
        width = max(sizes, default=0) // FLOAT.itemsize
        header = {"descr": FLOAT.str, "fortran_order": False, "shape": (count, width)}
        file.write(START + repr(header).ljust(HEADER_BYTES - 1).encode() + b"\n")
        failed = np.full(width, np.nan, FLOAT).tobytes()
        file.writelines(_vector(row) or failed for row in rows())

    def wrote(self, file: IO[bytes], rows: Rows) -> bool:
        return START.startswith(file.read(len(START)))


def write_ids(file: IO[bytes], rows: Rows) -> None:
    file.writelines(row[: row.index(b"\n") + 1] for row in rows())


def _vector(row: bytes) -> bytes:
    return row.partition(b"\n")[2]
