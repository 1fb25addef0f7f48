"""Runs CpuAcc's kernels with every buffer against a page that cannot be touched.

A stray access kills the process, so this is a script: `guarded.py TARGET FIRST COUNT`.
"""

import ctypes
import faulthandler
import mmap
import re
import sys
from dataclasses import replace
from itertools import cycle

import numpy as np

from shoal.backends import Backend, Unsupported
from shoal.backends.conformance.check import TOLERANCE
from shoal.backends.cpu_acc.codegen.compiler import Library, compile_object
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.backends.cpu_acc.lowering.halves import candidates
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.testing import check_backend

from support.control_cases import control_cases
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
        steps, arguments, *_ = lower(
            graph, Steps(self.target), candidates(graph) if self.fp16 else ()
        )
        adapt = str if self.machine is self.target else without_vnni
        functions = {
            s.source: Library(compile_object(adapt(s.source), self.machine)).function()
            for s in steps
        }
        buffers = {*arguments, *(view.buffer for step in steps for view in step.arguments)}
        sides = cycle([True, False])

        def run(*arrays):
            at_end = next(sides)
            memory = {buffer: fenced(buffer.array.nbytes, at_end) for buffer in buffers}
            values = {b: b.array for b in buffers if b.place == "constant"}
            for buffer, value in (values | dict(zip(arguments, arrays, strict=False))).items():
                memory[buffer][:] = np.frombuffer(value.tobytes(), np.uint8)
            for step in steps:
                table = np.array(
                    [memory[v.buffer].ctypes.data + v.byte_offset for v in step.arguments]
                )
                scratch, (rows, _, grain, parts) = fenced(step.scratch_bytes, at_end), step.extent
                # In pieces, as threads would call it.
                middle = rows // grain // 2 * grain
                for span in [(middle, rows), (0, middle)][: 1 + (middle > 0)]:
                    for part in range(parts):
                        kernel = KERNEL(functions[step.source].address)
                        assert not kernel(
                            table.ctypes.data, scratch.ctypes.data, *span, part, part + 1
                        )
            results = arguments[len(arrays) :]
            return [memory[b].view(b.array.dtype).reshape(b.array.shape).copy() for b in results]

        return run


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
    for case in draw(int(sys.argv[3]), int(sys.argv[2])):
        case = replace(case, number_format="float32") if backend.fp16 else case
        print(case.name, end=" ", flush=True)
        report = check_backend(backend, [case], tolerance=0.05 if backend.fp16 else TOLERANCE)
        print("passed" if report else report.failed or report.declined)
        failures += not report
    sys.exit(failures > 0)
