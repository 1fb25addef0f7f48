"""Has a kernel fail if any of its arithmetic overflows, by the flag that the CPU keeps.

The flag costs nothing for each value, and stays set though a clamp or a sigmoid hides the infinity.
"""

from shoal.backends.cpu_acc.codegen.kernel import OUT_OF_RANGE, Kernel
from shoal.backends.cpu_acc.codegen.values import I32, Value

_ARM_FLAG, _X86_FLAG = 4, 8  # in FPSR and in MXCSR


def clear_overflow(kernel: Kernel) -> None:
    if kernel.target.is_arm:
        kernel.perform("llvm.aarch64.set.fpsr", _status(kernel) & ~_ARM_FLAG)
    else:
        word = kernel.scratch(1, I32)
        word.store(_status(kernel) & ~_X86_FLAG)
        kernel.perform("llvm.x86.sse.ldmxcsr", word)
    _barrier(kernel)


def fail_on_overflow(kernel: Kernel) -> None:
    _barrier(kernel)
    flag = _ARM_FLAG if kernel.target.is_arm else _X86_FLAG
    with kernel.when((_status(kernel) & flag) > 0):
        kernel.leave(OUT_OF_RANGE)


def _status(kernel: Kernel) -> Value:
    if kernel.target.is_arm:
        return kernel.call("llvm.aarch64.get.fpsr", kernel.number(0), pure=False)
    word = kernel.scratch(1, I32)
    kernel.perform("llvm.x86.sse.stmxcsr", word)
    return word.load()


def _barrier(kernel: Kernel) -> None:
    """LLVM takes no account of flags. But arithmetic follows its loads, and precedes its stores."""
    kernel.line('call void asm sideeffect "", "~{memory}"()')
