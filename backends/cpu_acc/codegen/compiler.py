"""From IR text to machine code, and from that to an address in this process."""

import hashlib
import re
import threading
from collections.abc import Mapping, Sequence
from ctypes import string_at
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

from llvmlite import binding as llvm
from llvmlite.binding import ffi

from shoal.backends.cpu_acc.targets import Target

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

_DECLARATIONS = re.compile(r"(declare .*\n)*(?=define i64 @run\()")

_lock = threading.RLock()
_local = threading.local()
_libraries = count()


def function_key(source: str, target: Target) -> str:
    return hashlib.sha256(f"function {LLVM_VERSION} {target} {source}".encode()).hexdigest()


def can_combine(source: str) -> bool:
    """Whether it has only declarations beside its function, unlike a module from numba."""
    return _DECLARATIONS.match(source) is not None


def combined(sources: Mapping[str, str]) -> str:
    """One module, in which each source's `run` has the name that it is given here."""
    declarations, bodies = dict[str, None](), []
    for name, source in sources.items():
        start = found.end() if (found := _DECLARATIONS.match(source)) else 0
        declarations |= dict.fromkeys(source[:start].splitlines())
        bodies.append(source[start:].replace("@run(", f'@"{name}"('))
    return "\n".join([*declarations, *bodies])


def compile_object(source: str, target: Target) -> bytes:
    """Threads may call it at once.

    llvmlite holds one lock for every call to LLVM. The longest call needs none, since it has a
    context and a machine of its own.
    """
    machine = _machine(target)
    module = _optimised(source, machine)
    with ffi.OutputString() as error:
        if not (code := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return string_at(ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


def assembly(source: str, target: Target) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(_optimised(source, machine)))


class Library:
    """Named functions of an object file, loaded for as long as this lives."""

    def __init__(self, object_code: bytes, names: Sequence[str] = ("run",)) -> None:
        with _lock:
            builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
            for name in names:
                builder.export_symbol(name)
            self._library = builder.link(_linker(), f"f{next(_libraries)}")

    def function(self, name: str = "run") -> "Function":
        return Function(self._library[name], self)


@dataclass(frozen=True)
class Function:
    address: int
    library: Library  # which must outlive every use of the address


def _optimised(source: str, machine: Any) -> Any:
    """Generators unroll and vectorise for themselves, so only clean-up passes are needed."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_verifier()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _machine(target: Target) -> Any:
    """Each thread keeps its own."""
    machines = vars(_local)
    return machines.get(str(target)) or machines.setdefault(str(target), _new_machine(target))


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(
        f"{target.architecture}-unknown-linux-gnu"
    ).create_target_machine(
        cpu=target.core.name if target.is_arm else "x86-64",
        features=",".join(f"+{feature}" for feature in target.features),
        reloc="pic",
        codemodel="small",
    )


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
