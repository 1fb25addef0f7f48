"""Compares backends with CpuRef: on the model's outputs, and then layer by layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

import shoal
from shoal.api.opening import NetworkOptions, open_network
from shoal.backends.gpu_acc import device_count
from shoal.backends.host.plugins import Plugin, installed_plugins, plugin_files
from shoal.backends.identity import BackendId
from shoal.bench.devices import device_facts
from shoal.bench.options import check_amount
from shoal.bench.workload import Workload
from shoal.graph.errors import MISFITS
from shoal.graph.ir import Array, Graph, Node, Tensor
from shoal.graph.ops import BlockDense, DynamicQuantize, Quantize, RoundToInt8

VERSION = 1
REFERENCE = "CpuRef"
TOLERANCE = 1e-3
# Where computed floats are rounded to 8 bits, the last bit of a float can tip a whole step.
ROUNDED_TOLERANCE = 5e-2

Values = Mapping[str, Array]


@dataclass(frozen=True)
class Difference:
    """One tensor's, over all the items. Errors are in real values, and infinite for a misfit."""

    tensor: str
    max_error: float
    mean_error: float
    relative: float  # the largest error, as a part of the tensor's largest value
    differing: float  # the part of its values that are not exactly CpuRef's
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class Divergence:
    node: str
    operator: str
    difference: Difference


@dataclass(frozen=True)
class Comparison:
    backend: str
    nodes: int  # that it ran. CpuRef ran the rest.
    faults: tuple[str, ...]  # why it could not run nodes that it had offered to
    outputs: tuple[Difference, ...]
    layers: tuple[Divergence, ...] | None  # the wrong ones; None if it hides its layers

    @property
    def passed(self) -> bool:
        return not (self.faults or self.layers) and all(o.passed for o in self.outputs)


def compare(
    workload: Workload, where: NetworkOptions, tolerance: float | None = None
) -> Iterator[Comparison]:
    """Each of the named backends in turn, or else each that there is."""
    check_amount("tolerance", tolerance, may_be_zero=True)
    graph, expected = workload.model.graph, None
    usual = ROUNDED_TOLERANCE if any(_rounds_floats(n, graph) for n in graph.nodes) else TOLERANCE
    for_outputs, for_layers = (usual, TOLERANCE) if tolerance is None else (tolerance, tolerance)
    for name in where.backends or _every_backend(where):
        beside = replace(where, backends=[name, REFERENCE])
        with open_network(workload.model, beside) as network:
            results = list(map(network.run, workload.items))
            own = _placed(network.placement, name)
            faults = (
                f.reason for f in network.fallbacks if f.reason.startswith(f"{f.refused_by} failed")
            )
            takes_files = any(facts.takes_files for facts in device_facts(network).values())
        if expected is None:
            with shoal.compile(workload.model, [REFERENCE]) as reference:
                expected = list(map(reference.run, workload.items))
        yield Comparison(
            backend=next(iter(own.values()), name),
            nodes=len(own),
            faults=tuple(dict.fromkeys(faults)),
            outputs=tuple(
                _difference(t, results, expected, for_outputs) for t in workload.model.outputs
            ),
            layers=None if takes_files else tuple(_wrong_layers(workload, beside, own, for_layers)),
        )


def _every_backend(where: NetworkOptions) -> list[str]:
    if not where.in_process:
        with shoal.Runtime(where.address, plugin_dirs=where.plugin_dirs) as runtime:
            return sorted(runtime.device_spec.supported_backends - {REFERENCE})
    files = [Plugin.read(path) for folder in where.plugin_dirs for path in plugin_files(folder)]
    plugged = [kind.id for plugin in [*files, *installed_plugins()] for kind in plugin.load()]
    return ["CpuAcc", *["GpuAcc"] * bool(device_count()), *plugged]


def _placed(placement: Sequence[tuple[str, BackendId]], name: str) -> dict[str, BackendId]:
    return {node: owner for node, owner in placement if owner.casefold() == name.casefold()}


def _rounds_floats(node: Node, graph: Graph) -> bool:
    if isinstance(node.op, BlockDense):
        return node.op.rounds_input
    if not isinstance(node.op, Quantize | DynamicQuantize | RoundToInt8):
        return False
    return node.inputs[0].dtype.kind == "f" and node.inputs[0].name in graph.producers


def _wrong_layers(
    workload: Workload, where: NetworkOptions, own: Mapping[str, str], tolerance: float
) -> Iterator[Divergence]:
    """Every tensor is made an output. Each layer is then judged on the inputs that it really
    had, so that an earlier layer's error does not count against it.
    """
    if not own:
        return
    graph = workload.model.graph
    made = tuple(tensor for node in graph.nodes for tensor in node.outputs)
    variables, seen = workload.model.variables, list[Values]()
    opened = replace(workload.model, graph=replace(graph, outputs=made), variables=())
    with open_network(opened, where) as network:
        names, state = [t.name for t in graph.inputs], [v.initial for v in variables]
        for item in workload.items:
            inputs = dict(zip(names, [*item, *state], strict=True))
            seen.append(inputs | network.run(inputs))
            state = [seen[-1][variable.output] for variable in variables]
    for node in (node for node in graph.nodes if node.name in own):
        try:
            expected = [_evaluated(node, values) for values in seen]
        except MISFITS:  # an earlier layer gave it something that it cannot take
            continue
        differences = [_difference(tensor, seen, expected, tolerance) for tensor in node.outputs]
        if wrong := [difference for difference in differences if not difference.passed]:
            yield Divergence(node.name, node.op.kind, wrong[0])


def _evaluated(node: Node, values: Values) -> Values:
    arrays = [values[t.name] if t.value is None else t.value for t in node.inputs]
    return dict(zip((t.name for t in node.outputs), node.evaluate(*arrays), strict=True))


def _difference(
    tensor: Tensor, results: Sequence[Values], expected: Sequence[Values], tolerance: float
) -> Difference:
    name = tensor.name
    if any(r[name].shape != e[name].shape for r, e in zip(results, expected, strict=True)):
        return Difference(name, math.inf, math.inf, math.inf, 1.0, tolerance, False)
    got, wanted = (
        np.concatenate([_real(tensor, values[name]).ravel() for values in side])
        for side in (results, expected)
    )
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    if not differs.any():
        return Difference(name, 0.0, 0.0, 0.0, 0.0, tolerance, True)
    errors = np.nan_to_num(np.abs(got[differs] - wanted[differs]), nan=math.inf, posinf=math.inf)
    # Plain integers are indices and counts: one that is large is no nearer to being right.
    is_exact = tensor.dtype.kind in "iub" and tensor.quantization is None
    largest = 1.0 if is_exact else np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0) or 1.0
    relative = float(errors.max() / largest)
    most, mean = float(errors.max()), float(errors.sum() / got.size)
    return Difference(
        name, most, mean, relative, float(differs.mean()), tolerance, relative <= tolerance
    )


def _real(tensor: Tensor, array: Array) -> Array:
    if tensor.quantization and array.dtype.kind in "iu":
        array = tensor.quantization.dequantize(array)
    return array.astype(np.result_type(np.float64, array.dtype))
