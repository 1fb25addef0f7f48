"""Mesa's compiler for the Mali-G610, which runs under qemu with a stand-in for the device."""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from shoal.backends.gpu_acc.kernels.kernel import Launch, program_source
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.backends.gpu_acc.target import GpuTarget

from support.needs import ROOT, require, tool

SYSROOT = ROOT / "build" / "mali"
G610 = GpuTarget("blocks", "khr", units=4, half=True)

_INSTRUCTION = re.compile(r"^\s*([A-Z][A-Z0-9_]+[. ].*)$", re.MULTILINE)
_SPILLS = re.compile(r"(\d+):\d+ spills:fills")


class MaliKernel(NamedTuple):
    spills: int
    instructions: list[str]

    @property
    def inner_loop(self):
        """The instructions of the loop that ends first."""
        for at, instruction in enumerate(self.instructions, 1):
            if back := re.match(r"BRANCH.*offset:-(\d+)", instruction):
                return self.instructions[at - int(back[1]) : at]
        return self.instructions


def launches_of(graph, target):
    """As an untuned device has them."""
    (items,) = target.batch_sizes
    return [Launch(kernel, kernel.schedules(items)[0]) for kernel in GpuPlan(graph, target).kernels]


def compile_for_mali(*programs, listing=False):
    """Each program is a target and its launches. Instructions are given only with `listing`.

    The kernels come program by program, but in no order within one.
    """
    require(SYSROOT.is_dir(), "Mesa's Mali compiler is not unpacked (run `make mali`)")
    shim = SYSROOT / "usr/lib/aarch64-linux-gnu/libpanfrost_noop_drm_shim.so"
    qemu = [tool("qemu-aarch64-static"), "-cpu", "cortex-a72", "-L", SYSROOT]
    python = [SYSROOT / "usr/bin/python3", "-I", Path(__file__).with_name("on_mali.py")]
    environment = {
        "OCL_ICD_VENDORS": "libRusticlOpenCL.so.1",
        "RUSTICL_ENABLE": "panfrost",
        "PAN_GPU_ID": "a867",
        "BIFROST_MESA_DEBUG": "shaderdb,shaders" if listing else "shaderdb",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    sources = [(program_source(launches, target), target.language) for target, launches in programs]
    ended = subprocess.run(
        [*qemu, "-E", f"LD_PRELOAD={shim}", *python],
        input=json.dumps(sources),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr[-4000:]
    *parts, _ = _SPILLS.split(ended.stderr)
    reports = zip(parts[::2], parts[1::2], strict=True)
    # Mesa builds each kernel twice: for any launch, and then for one that starts at work item 0.
    compiled = [
        MaliKernel(int(spills), _INSTRUCTION.findall(text.rpartition("\n}")[2]))
        for text, spills in reports
    ]
    assert len(compiled) == 2 * sum(len({x.name for x in launches}) for _, launches in programs)
    return list(map(max, compiled[::2], compiled[1::2]))
