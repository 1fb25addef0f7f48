"""This core's measured peak: the kernels' own multiply-add, in a loop that does nothing else."""

import ctypes
import time

from shoal.backends.cpu_acc.codegen.code import Code, Variable
from shoal.backends.cpu_acc.codegen.compiler import Library, compile_object
from shoal.backends.cpu_acc.codegen.memory import pointer_at
from shoal.backends.cpu_acc.kernels.multiply_add import MultiplyAdd
from shoal.backends.cpu_acc.targets import Target

ROUNDS = 200_000


def operations_a_second(target: Target, multiplier: MultiplyAdd) -> float:
    code, lanes, count = Code(target, 1), multiplier.lanes(target), target.registers // 8
    memory, size = pointer_at(code.parameters[0], multiplier.sums), lanes * multiplier.depth
    sums = [
        [Variable((memory + 0).load(lanes)) for _ in range(count + 1)] for _ in range(count + 1)
    ]
    vector = size // multiplier.rows
    weights = [(memory.to(multiplier.weights) + n).load(vector) for n in range(count + 1)]
    for turn in code.range(0, ROUNDS):
        for at, row in enumerate(sums):
            data = (memory.to(multiplier.data) + (turn & 1) * vector + at * 2 * vector).load(vector)
            for total, factor in zip(row, weights, strict=True):
                total.value = multiplier.add(total.value, data, factor)
    for at, total in enumerate(total for row in sums for total in row):
        (memory + at * lanes).store(total.value)
    function = Library(compile_object(code.text(), target)).function()
    run, zeros = (
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address),
        ctypes.create_string_buffer(8192),
    )
    seconds = []
    for _ in range(50):
        start = time.perf_counter()
        run(ctypes.addressof(zeros) + -ctypes.addressof(zeros) % 64)
        seconds.append(time.perf_counter() - start)
    return 2 * size * (count + 1) ** 2 * ROUNDS / min(seconds)
