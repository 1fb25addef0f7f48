"""One open OpenCL device."""

import re
import threading
import warnings
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from shoal.backends.gpu_acc.target import Dot, GpuTarget, Tiling
from shoal.graph.ir import Array

OPTIONS = ["-w"]

_binding = threading.Lock()  # pyopencl warns if two threads make a kernel of one name at once


class Gpu:
    def __init__(self, device: cl.Device, tiling: Tiling | None, fp16: bool) -> None:
        self.device = device
        self.context = cl.Context([device])
        self.name = device.name.strip()
        self.identity = f"{self.name}, {device.platform.version}, driver {device.driver_version}"
        self.is_unified = bool(device.host_unified_memory)
        self.target = target_of(device, tiling, fp16)

    def compile(self, source: str) -> cl.Program:
        return self._build(cl.Program(self.context, source))

    def load(self, binary: bytes) -> cl.Program:
        return self._build(cl.Program(self.context, [self.device], [binary]))

    def allocate(self, nbytes: int, for_host: bool = False) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if for_host else 0)
        return cl.Buffer(self.context, flags, max(nbytes, 1))

    def upload(self, value: Array) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=np.ascontiguousarray(value))

    def queue(self, timed: bool = False) -> cl.CommandQueue:
        """Timing slows each launch down."""
        timing = cl.command_queue_properties.PROFILING_ENABLE
        return (
            cl.CommandQueue(self.context, None, timing) if timed else cl.CommandQueue(self.context)
        )

    def responds(self) -> bool:
        """Drivers give the same error for a full device and a dead one. This tells them apart."""
        try:
            word = np.zeros(1, np.int32)
            cl.enqueue_copy(self.queue(), word, self.upload(word))
        except cl.Error:
            return False
        return True

    def _build(self, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build([*OPTIONS, self.target.language])
        return program


def target_of(device: cl.Device, tiling: Tiling | None, fp16: bool) -> GpuTarget:
    # A Mali has no local memory of its own, whatever its driver says.
    is_local = device.local_mem_type == cl.device_local_mem_type.LOCAL and "Mali" not in device.name
    return GpuTarget(
        tiling or ("tiles" if is_local else "blocks"),
        _dot(device),
        device.max_compute_units,
        device.max_work_group_size,
        device.local_mem_size,
        fp16,
        half="cl_khr_fp16" in device.extensions.split(),
        mma=tiling is None and _nvidia_version(device) >= (8, 0),
    )


def bind_kernel(program: cl.Program, name: str, buffers: Sequence[cl.Buffer]) -> cl.Kernel:
    """A function with all its arguments but the first, the number of items."""
    with _binding:
        function = cl.Kernel(program, name)
    for position, buffer in enumerate(buffers, 1):
        function.set_arg(position, buffer)
    return function


def enqueue(
    queue: cl.CommandQueue, function: cl.Kernel, group: int, ranges: Sequence[tuple[int, int]]
) -> list[cl.Event]:
    return [
        cl.enqueue_nd_range_kernel(queue, function, (size,), (group,), (first,))
        for first, size in ranges
    ]


def wait(queue: cl.CommandQueue, events: Sequence[cl.Event]) -> None:
    """Raises if one of these commands failed, which `finish` alone does not."""
    queue.finish()
    if events:
        cl.wait_for_events(events)


def duration(events: Sequence[cl.Event]) -> float:
    """The seconds that finished launches took, on a timed queue."""
    return float(sum(event.profile.end - event.profile.start for event in events)) * 1e-9


def _nvidia_version(device: cl.Device) -> tuple[int, int]:
    """Its compute capability."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0, 0
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def _dot(device: cl.Device) -> Dot:
    extensions = device.extensions.split()
    if _nvidia_version(device) >= (6, 1):
        return "ptx"
    if "cl_arm_integer_dot_product_int8" in extensions:
        return "arm"
    # Earlier versions of Mesa offer the function on a Mali, but emulate it with integer products.
    version = tuple(map(int, re.findall(r"\d+", device.driver_version)[:2]))
    is_emulated = "Panfrost" in device.name and version < (25, 1)
    has_function = "cl_khr_integer_dot_product" in extensions and device.version >= "OpenCL 3.0"
    return "khr" if has_function and not is_emulated else "none"
