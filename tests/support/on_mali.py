"""Runs in AArch64 Python under qemu: builds OpenCL C with Mesa's Mali compiler.

It has only the standard library. Its input is a JSON list of sources, each with the compiler's
options. Mesa prints each kernel's statistics on the standard error.
"""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

ALL_DEVICES, BUILD_LOG = 0xFFFFFFFF, 0x1183


def main():
    cl = ctypes.CDLL("libOpenCL.so.1")
    cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
    platform, device = c_void_p(), c_void_p()
    assert cl.clGetPlatformIDs(1, byref(platform), None) == 0
    assert cl.clGetDeviceIDs(platform, c_uint64(ALL_DEVICES), 1, byref(device), None) == 0
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    for text, options in json.load(sys.stdin):
        source = c_char_p(text.encode())
        program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(source), None, None))
        if cl.clBuildProgram(program, 1, byref(device), options.encode(), None, None):
            log = ctypes.create_string_buffer(1 << 20)
            cl.clGetProgramBuildInfo(program, device, BUILD_LOG, c_size_t(len(log)), log, None)
            sys.exit(log.value.decode())


main()
