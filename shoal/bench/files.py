"""Benchmarks as JSON and as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from shoal.bench.result import Benchmark
from shoal.jobs.sinks.formats import spreadsheet_safe

VERSION = 1


def as_document(results: Sequence[Benchmark]) -> dict[str, Any]:
    """The top level is the fastest run. A sweep's runs are all under "sweep"."""
    fastest = max(results, key=lambda result: (result.met_bound, result.items_per_second))
    runs = {"sweep": list(map(asdict, results))} if fastest.point else {}
    return {"version": VERSION, **asdict(fastest), **runs}


def as_csv(results: Sequence[Benchmark]) -> str:
    """A row for each run. Columns are the JSON's keys, joined by dots; its lists are left out."""
    rows = [_row(result) for result in results]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([spreadsheet_safe(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _row(result: Benchmark) -> dict[str, Any]:
    fields = asdict(result)
    fields["devices"] = {f"{use['board']}/{use['backend']}": use for use in fields["devices"]}
    fields["warnings"] = "; ".join(result.warnings)
    if "model" in result.point:  # which tells apart two files of one name
        fields["model"] = result.point["model"]
    for name in ("windows", "trials", "layers", "point"):
        del fields[name]
    return _flat(fields)


def _flat(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            is_list = isinstance(value, list | tuple)
            flat[prefix + key] = " ".join(map(str, value)) if is_list else value
    return flat
