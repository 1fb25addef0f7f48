"""Runs CpuAcc's kernels with every buffer against a page that cannot be touched.

A stray access kills the process, so this is a script: `guarded.py TARGET FIRST COUNT`, and then
`fp16` for halves, or `dynamic` for graphs of symbolic sizes.
"""

import ctypes
import faulthandler
import logging
import mmap
import re
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, product

import numpy as np

from shoal.backends import Backend, Unsupported
from shoal.backends.conformance.check import TOLERANCE
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.backends.cpu_acc.lowering.halves import candidates
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.backends.host.device import Device
from shoal.backends.host.specialization import has_empty_tensor
from shoal.graph.errors import InputError
from shoal.graph.shapes.binding import bind
from shoal.graph.shapes.symbolic import Trace, is_symbolic
from shoal.testing import check_backend

from support.control_cases import control_cases
from support.dynamic_graphs import expected_of, loosened_case, random_case
from support.odd_cases import odd_cases, odd_int16_cases

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)


def fenced(nbytes, at_end):
    """Bytes full of NaNs that begin, or end, at a fence."""
    pages = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for fence in (0, pages + mmap.PAGESIZE):
        start = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(start, mmap.PAGESIZE, 0) == 0
    return memory[mmap.PAGESIZE + (pages - nbytes) * at_end :][:nbytes]


def without_vnni(source):
    """Spells `vpdpbusd` out, as Intel's manual defines it, for a CPU that lacks it."""

    def definition(match):
        lanes = int(match[1]) // 32
        sums, data, wide = f"<{lanes} x i32>", f"<{4 * lanes} x i8>", f"<{4 * lanes} x i32>"
        lines = [
            f"define internal {sums} @dot({sums} %s0, {data} %a, {data} %b) noinline #0 {{",
            f"%x = zext {data} %a to {wide}\n%y = sext {data} %b to {wide}\n%p = mul {wide} %x, %y",
        ]
        for n in range(4):
            mask = ", ".join(f"i32 {4 * lane + n}" for lane in range(lanes))
            lines.append(f"%p{n} = shufflevector {wide} %p, {wide} poison, {sums} <{mask}>")
            lines.append(f"%s{n + 1} = add {sums} %s{n}, %p{n}")
        return "\n".join([*lines, f"ret {sums} %s4\n}}"])

    source = re.sub(r"declare .*@llvm\.x86\.avx512\.vpdpbusd\.(\d+).*", definition, source)
    return re.sub(r"@llvm\.x86\.avx512\.vpdpbusd\.\d+", "@dot", source)


class Guarded(Backend):
    id = "Guarded"
    takes_symbols = True

    def __init__(self, name, fp16):
        self.fp16 = fp16
        self.target = self.machine = TARGETS[name]
        if self.target not in host_targets():
            features = tuple(f for f in self.target.features if "vnni" not in f)
            self.machine = replace(self.target, features=features)

    def supports(self, node):
        reason = refusal(node, self.target)
        return Unsupported(reason) if reason else True

    def compile(self, graph):
        collected = Steps(self.target)
        steps, arguments, *_ = lower(graph, collected, candidates(graph) if self.fp16 else ())
        adapt = str if self.machine is self.target else without_vnni
        cache = CodeCache(self.machine)
        cache.add_functions(adapt(step.source) for step in steps)
        functions = {step.source: cache.function_for(adapt(step.source)) for step in steps}
        buffers = {*arguments, *(view.buffer for step in steps for view in step.arguments)}
        sides = cycle([True, False])

        def run(*arrays):
            at_end, trace = next(sides), Trace(arrays[-1].tolist() if graph.is_symbolic else ())

            def numbers(*sizes):
                return [trace.evaluate(str(size)) for size in sizes]

            memory = {buffer: fenced(*numbers(buffer.array.nbytes), at_end) for buffer in buffers}
            tables = [t.function(t.node, *numbers(*t.sizes)) for t in collected.tables]
            inputs = [*arrays[: len(graph.inputs)], *tables]
            values = {b: b.array for b in buffers if b.place == "constant"}
            for buffer, value in (values | dict(zip(arguments, inputs, strict=False))).items():
                memory[buffer][:] = np.frombuffer(value.tobytes(), np.uint8)
            starts = {b: memory[b].ctypes.data * (b.place != "size") for b in buffers}
            for step in steps:
                table = np.array(
                    [starts[v.buffer] + numbers(v.byte_offset)[0] for v in step.arguments]
                )
                rows, _, grain, parts = numbers(*step.extent)
                scratch = fenced(*numbers(step.scratch_bytes), at_end)
                # In pieces, as threads would call it. Symbolic rows may be cut anywhere.
                middle = rows // grain // 2 * grain
                spans = [(middle, rows), (0, middle)][: 1 + (middle > 0)]
                if is_symbolic(step.extent.rows):
                    spans = [(rows // 4, rows), (0, rows // 4)]
                for span, part in product(spans, range(parts)):
                    kernel = KERNEL(functions[step.source].address)
                    if kernel(table.ctypes.data, scratch.ctypes.data, *span, part, part + 1):
                        raise InputError("a kernel failed")
            return [
                memory[b].view(b.array.dtype).reshape(numbers(*b.array.shape)).copy()
                for b in arguments[len(inputs) :]
            ]

        return run


def check_dynamic(backend, name, graph, items):
    """Against CpuRef, at each size. Only an empty item may be compiled for its exact shape."""
    print(name, end=" ", flush=True)
    device, symbolic, compile_it = Device(backend), [], backend.compile
    backend.compile = lambda graph: symbolic.append(graph.is_symbolic) or compile_it(graph)
    device.is_built_in = True
    program = device.compile(graph).program
    for arrays in items:
        if (expected := expected_of(graph, arrays)) is None:
            with suppress(InputError):  # an item with nothing to compute need not be refused
                program(*arrays)
                assert has_empty_tensor(bind(graph, arrays))
            continue
        if not all(np.isfinite(array).all() for array in expected):  # Winograd's method fails
            continue
        for result, wanted in zip(program(*arrays), expected, strict=True):
            tolerance = 1e-4 * np.abs(wanted).max(initial=1) if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(result, wanted, 0, tolerance, strict=True)
    print("passed", len(symbolic), symbolic.count(False))


def refuse_exact_shapes(record):
    assert "alone" not in record.msg, record.getMessage()


if __name__ == "__main__":
    faulthandler.enable()
    backend, failures = Guarded(sys.argv[1], "fp16" in sys.argv), 0
    draw = (
        control_cases
        if "control" in sys.argv
        else odd_int16_cases
        if "int16" in sys.argv
        else odd_cases
    )
    if "dynamic" in sys.argv:
        logging.getLogger("shoal.backends.host.symbolic").addFilter(refuse_exact_shapes)
        for seed in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
            if draw is odd_cases:
                drawn = random_case(seed)
            else:
                drawn = loosened_case(*draw(1, seed), np.random.default_rng(seed))
            print(seed, end=" ")
            check_dynamic(Guarded(sys.argv[1], False), *drawn)
        sys.exit()
    for case in draw(int(sys.argv[3]), int(sys.argv[2])):
        case = replace(case, number_format="float32") if backend.fp16 else case
        print(case.name, end=" ", flush=True)
        report = check_backend(backend, [case], tolerance=0.05 if backend.fp16 else TOLERANCE)
        print("passed" if report else report.failed or report.declined)
        failures += not report
    sys.exit(failures > 0)
