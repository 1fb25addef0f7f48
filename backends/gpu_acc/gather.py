"""Copies a batch's arrays into one block of memory, in calls that do not hold the GIL.

NumPy takes the GIL again after each array, so it would stop while another thread queues kernels.
The stores bypass the caches, which is faster for memory that only the device reads.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from shoal.graph.ir import Array

# From this size two threads copy, since one is slower than a large GPU. More gained nothing.
SHARED_BYTES = 4 << 20

_SOURCE = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.umin.i64(i64, i64)

; Whole cache lines of the row are streamed. What lies before and after them is copied as usual.
define internal void @copy(ptr %row, ptr %source, i64 %nbytes) {
entry:
  %address = ptrtoint ptr %row to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, 63
  %head = call i64 @llvm.umin.i64(i64 %gap, i64 %nbytes)
  call void @llvm.memcpy.p0.p0.i64(ptr %row, ptr %source, i64 %head, i1 false)
  br label %test
test:
  %at = phi i64 [%head, %entry], [%after, %stream]
  %from = getelementptr i8, ptr %source, i64 %at
  %to = getelementptr i8, ptr %row, i64 %at
  %left = sub i64 %nbytes, %at
  %has_line = icmp uge i64 %left, 64
  br i1 %has_line, label %stream, label %tail
stream:
  %line = load <8 x i64>, ptr %from, align 1
  store <8 x i64> %line, ptr %to, align 64, !nontemporal !{i32 1}
  %after = add i64 %at, 64
  br label %test
tail:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %left, i1 false)
  ret void
}

define void @gather(ptr %rows, ptr %sources, i64 %count, i64 %nbytes) {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%copied, %next]
  %row = phi ptr [%rows, %entry], [%end, %next]
  %has_row = icmp ult i64 %i, %count
  br i1 %has_row, label %next, label %done
next:
  %place = getelementptr ptr, ptr %sources, i64 %i
  %source = load ptr, ptr %place
  call void @copy(ptr %row, ptr %source, i64 %nbytes)
  %end = getelementptr i8, ptr %row, i64 %nbytes
  %copied = add i64 %i, 1
  br label %test
done:
  fence seq_cst
  ret void
}
"""


def gather(rows: Array, arrays: Sequence[Array]) -> None:
    """`rows` is a contiguous matrix. Raises ValueError unless each array fills one of its rows."""
    count, size = rows.shape
    flat = [np.ascontiguousarray(array, rows.dtype).reshape(size) for array in arrays]
    sources = np.array([array.ctypes.data for array in flat], np.uintp).reshape(count)
    function, _ = _compiled()
    target, source, nbytes = rows.ctypes.data, sources.ctypes.data, size * rows.itemsize
    if rows.nbytes < SHARED_BYTES:
        function(target, source, count, nbytes)
        return
    half = count // 2
    (other := threading.Thread(target=function, args=(target, source, half, nbytes))).start()
    try:
        function(target + half * nbytes, source + half * sources.itemsize, count - half, nbytes)
    finally:
        other.join()


@cache
def _compiled() -> tuple[Callable[..., None], object]:
    """The function, and what owns its code. A board with unified memory never needs it."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    builder = llvm.JITLibraryBuilder().add_ir(_SOURCE).add_current_process()
    library = builder.export_symbol("gather").link(linker, "gather")
    return ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)(library["gather"]), (library, linker)
