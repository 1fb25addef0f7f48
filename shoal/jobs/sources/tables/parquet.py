"""Reads the chosen columns of a Parquet file, a few rows at a time."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from shoal.extras import import_extra
from shoal.graph.errors import InputError
from shoal.jobs.sources.tables.rows import Columns, TableRow, find_column

BUFFER_BYTES = 2**20  # without a buffer, Arrow reads a row group's whole column at once
BATCH_ROWS = 32  # cells may be photos


def read_parquet(path: Path, columns: Columns) -> Iterator[TableRow]:
    arrow = import_extra("pyarrow", "tables", "Parquet")
    parquet = import_extra("pyarrow.parquet", "tables", "Parquet")
    numbers = count()
    try:
        with (
            path.open("rb") as stream,
            parquet.ParquetFile(
                stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            titles = file.schema_arrow.names
            names = [titles[find_column(titles, name, path)] for name in columns.names]
            wanted = list(dict.fromkeys(names))
            for batch in file.iter_batches(BATCH_ROWS, columns=wanted, use_threads=False):
                for cells in zip(*(batch[name] for name in names), strict=True):
                    place = f"row {next(numbers):,}"
                    try:
                        yield TableRow(place, *(_value(cell, arrow) for cell in cells))
                    except (ValueError, OverflowError) as error:
                        yield TableRow(place, error=f"the row cannot be read: {error}")
    except (OSError, arrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"cannot read {path} as Parquet: {cause}") from error


def _value(cell: Any, arrow: Any) -> Any:
    """Lists of numbers become arrays, which keeps their type and is far quicker."""
    if not cell.is_valid:
        return None
    if isinstance(cell, arrow.FixedShapeTensorScalar):
        return np.array(cell.to_numpy(), order="C")
    if isinstance(cell, arrow.ListScalar):
        values, shape = cell.values, [len(cell.values)]
        while hasattr(values, "value_lengths") and not values.null_count:
            if len(lengths := values.value_lengths().unique()) != 1:
                break
            values, shape = values.flatten(), [*shape, lengths[0].as_py()]
        is_number = arrow.types.is_integer(values.type) or arrow.types.is_floating(values.type)
        if is_number and not values.null_count:
            return np.array(values).reshape(shape)
    return cell.as_py()
