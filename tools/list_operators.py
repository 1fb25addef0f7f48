"""Writes docs/operators.md from the importers' tables and the backends' own answers.

python tools/list_operators.py
"""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import defs

from shoal.backends.conformance.catalogue import cases
from shoal.backends.cpu_acc.lowering import support as cpu_acc
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.backends.gpu_acc.kernels import table as gpu_acc
from shoal.graph import ops
from shoal.graph.importers.onnx import conversion as onnx_importer
from shoal.graph.importers.tflite import conversion as tflite_importer
from shoal.graph.importers.tflite.opcodes import BUILTINS
from shoal.graph.ir import Node, Op, Tensor
from shoal.graph.quantization import Quantization

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

QUANTIZED = ("int8", "uint8", "int16")
TYPES = ("float32", "float16", *QUANTIZED, "int32", "int64")
REFUSALS: dict[str, Callable[[Node], str | None]] = {
    "CpuAcc": partial(cpu_acc.refusal, target=TARGETS["neon"]),
    "GpuAcc": gpu_acc.refusal,
}
# Operators that are defined for fewer types.
OWN_TYPES: dict[type[Op], tuple[str, ...]] = {
    **dict.fromkeys((ops.And, ops.Not, ops.Or, ops.Xor), ("bool",)),
    **dict.fromkeys((ops.Quantize, ops.Dequantize), QUANTIZED),
    ops.DynamicDense: ("float32",),
}

TEXT = """\
# Operators

<!-- Written by tools/list_operators.py. -->

An importer turns each of a file's operators into one or more of Shoal's own, which backends then
take or refuse. `shoal plan MODEL` shows the outcome for a model, with the reason for each refusal.
[Models](models.md) describes the number formats, and the uses that are not supported.

## TFLite

{tflite}

## ONNX

{onnx}

## Backends

**CpuRef runs every operator in every type.** The table gives the types in which the other two take
an operator's usual form; a rare form, such as pooling in 3-D, may still go to CpuRef. int8,
uint8 and int16 are quantised. The operators are the dataclasses of `shoal.ops`.

{backends}

## Adding an operator

1. **Write its converter** in `graph/importers/onnx/converters/`, or in its TFLite counterpart:
   one function under `@converts("Name")`. Where Shoal's operators can say it, that is all:
   `deformable.py` makes ONNX's `DeformConv` of a `GridSample` and a `Conv`. A new file is listed in
   the folder's `__init__.py`.
2. **If they cannot, define it** in its family's file in `graph/ops/`, and list it in that file's
   `__all__`. It is a subclass of `Op` with attributes, `infer`, `evaluate`, its cost
   (`operations`) and the sizes that it keeps (`symbols`); `rules.py` has the usual ones, and a
   subclass of `Unary` needs only `real`. CpuRef, constant folding and serialisation follow. A fused
   operator is a `Composite`, whose `decompose` serves the backends that have no kernel for it.
3. **For speed, give it a kernel**, and a line in the backend's table: `lowering/support.py` or
   `gpu_acc/kernels/table.py`. An example in `backends/conformance/` holds both to CpuRef.
   `graph/shapes/masking.py` says whether inputs may be [padded](models.md#inputs-of-changing-size).
4. **Test it against a peer** with `check` from `tests/support/`, and run `tools/list_operators.py`
   and `tools/list_interface.py`.
"""


def page() -> str:
    return TEXT.format(tflite=tflite_section(), onnx=onnx_section(), backends=backend_table())


def tflite_section() -> str:
    known = set(tflite_importer.CONVERTERS)
    builtins = set(BUILTINS.values())
    missing = builtins - known - {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    return "\n\n".join(
        [
            listing("Builtin", known & builtins),
            listing("Custom", known - builtins),
            listing("Not supported", (n for n in missing if not n.startswith("STABLEHLO")))
            + "\nNor are the other `STABLEHLO` operators.",
        ]
    )


def onnx_section() -> str:
    domains = defaultdict(set)
    for domain, name in onnx_importer.CONVERTERS:
        domains[domain].add(name)
    others = [s for s in defs.get_all_schemas() if not s.domain and s.name not in domains[""]]
    bodies = {s.name for s in others if s.has_function or s.has_context_dependent_function}
    return "\n\n".join(
        [
            listing("Standard", domains.pop("")),
            listing("Expanded from their function bodies", bodies),
            *(listing(f"In `{domain}`", names) for domain, names in sorted(domains.items())),
            listing("Not supported", {schema.name for schema in others} - bodies),
        ]
    )


def listing(title: str, names: Iterable[str]) -> str:
    ordered = sorted(names)
    return textwrap.fill(f"**{title}** ({len(ordered)}): {', '.join(ordered)}.", 100)


def backend_table() -> str:
    drawn: dict[type[Op], Node] = {}
    for case in cases("*/float32", "*quantize/*/int8"):
        for node in case.graph.nodes:
            drawn.setdefault(type(node.op), node)
    rows = defaultdict(list)
    for name, kind in sorted(Op.registry.items()):
        if kind in drawn or is_concrete(kind):
            node = drawn.get(kind) or sketched(kind)
            rows[tuple(accepted(node, refusal) for refusal in REFUSALS.values())].append(name)
    lines = [("Operators", *REFUSALS), ("---",) * (1 + len(REFUSALS))]
    lines += [(", ".join(names), *cells) for cells, names in rows.items()]
    lines[2:] = sorted(lines[2:], key=lambda row: (row[1:].count("none"), row))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def is_concrete(kind: type[Op]) -> bool:
    bases = ops.Binary, ops.Clamped, ops.Numeric, ops.Pool, ops.Predicate, ops.Product
    others = ops.Composite, ops.Custom, ops.Reduction, ops.Total, ops.Unary, ops.View
    return hasattr(ops, kind.__name__) and kind not in bases + others


def sketched(kind: type[Op]) -> Node:
    """A stand-in for an operator that has no case in floats. Backends go by its types."""
    plausible = {"axis": 3, "table": (0,) * 256}
    attributes: Any = fields(kind)  # type: ignore[arg-type]
    op = kind(**{f.name: plausible.get(f.name) for f in attributes if f.default is MISSING})
    x = Tensor("x", (1, 4, 4, 4), np.dtype(np.float32))
    return Node("", op, (x,), (x,))


def accepted(node: Node, refusal: Callable[[Node], str | None]) -> str:
    candidates = OWN_TYPES.get(type(node.op), TYPES)
    types = tuple(name for name in candidates if not refusal(retyped(node, name)))
    return "all" if types == TYPES else " ".join(types) or "none"


def retyped(node: Node, name: str) -> Node:
    """The node with its data in another type: for a change of type, on the side that is stored."""
    is_conversion = isinstance(node.op, ops.Quantize | ops.Dequantize)
    is_integer = node.inputs[0].dtype == np.int32  # the suite draws some on integers only
    data = np.int8 if is_conversion else np.int32 if is_integer else np.float32
    units = Quantization.per_tensor(0.1) if name in QUANTIZED else None

    def changed(tensor: Tensor) -> Tensor:
        is_data = tensor.dtype == data
        return replace(tensor, dtype=np.dtype(name), quantization=units) if is_data else tensor

    inputs = tuple(map(changed, node.inputs))
    if isinstance(node.op, ops.Product) and units:
        inputs = (*inputs[:2], *(replace(bias, dtype=np.dtype(np.int32)) for bias in inputs[2:]))
    return replace(node, inputs=inputs, outputs=tuple(map(changed, node.outputs)))


if __name__ == "__main__":
    PAGE.write_text(page())
