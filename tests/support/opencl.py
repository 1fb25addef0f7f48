"""GpuAcc for tests, which on a CPU spend nearly all their time in PoCL's compiler."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from shoal.backends import Unavailable
from shoal.backends.gpu_acc import GpuAcc, kernels
from shoal.backends.gpu_acc.kernels.kernel import Launch, program_source
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.testing import check_backend

from support.needs import require

# Otherwise PoCL compiles each kernel again for its work-group size, and vectorises it.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")


def gpu_acc(**options):
    try:
        _keep_driver_loaded()
    except Unavailable as error:
        require(False, f"{error} (the tests can also run on pocl-opencl-icd)")
    return GpuAcc(named=True, **options)


def is_real(backend):
    """Whether it runs on a GPU, where compiling and running are cheap."""
    import pyopencl as cl

    return not backend.gpu.device.type & cl.device_type.CPU


def assert_passes(backend, chosen):
    with one_program(backend, [case.graph for case in chosen]):
        report = check_backend(backend, chosen)
    assert report
    assert not report.declined


def aim(backend, **properties):
    """Generates kernels as if the device had these properties."""
    backend.gpu.target = replace(backend.gpu.target, **properties)
    return backend


def with_matrix_instructions(**options):
    """NVIDIA's, or else a stand-in for them in plain OpenCL C."""
    backend = gpu_acc(**options)
    if backend.gpu.target.mma:
        return backend
    real, compile_it = Path(kernels.__file__).with_name("ptx.cl").read_text(), backend.gpu.compile
    stand_in = Path(__file__).with_name("ptx.cl").read_text()
    backend.gpu.compile = lambda source: compile_it(
        source.replace(real, stand_in).replace("KERNEL {", "KERNEL { WARP_WORDS")
    )
    return aim(backend, tiling="tiles", mma=True, local_bytes=49152)


@contextmanager
def unoptimised(backend):
    """On a CPU, that compiles three times as fast."""
    from shoal.backends.gpu_acc import gpu

    with pytest.MonkeyPatch.context() as patch:
        if not is_real(backend):
            patch.setattr(gpu, "OPTIONS", [*gpu.OPTIONS, "-cl-opt-disable"])
        yield


@contextmanager
def one_program(backend, graphs):
    """Builds the kernels of all these graphs in one go."""
    from shoal.backends.gpu_acc.program_cache import ProgramCache

    target = backend.gpu.target
    launches = [
        Launch(kernel, kernel.schedules(items)[0])
        for graph in graphs
        for kernel in GpuPlan(graph, target).kernels
        for items in target.batch_sizes
    ]
    with unoptimised(backend), pytest.MonkeyPatch.context() as patch:
        program = backend.gpu.compile(program_source(launches, target))
        patch.setattr(ProgramCache, "program", lambda *_: program)
        yield


@cache
def _keep_driver_loaded():
    """PoCL takes a second to load its library again after the last context has gone."""
    return GpuAcc(named=True)
