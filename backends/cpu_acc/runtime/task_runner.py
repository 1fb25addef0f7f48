"""Generates the native code that runs a task list: one call from Python, on any number of threads.

A task list is phases of tasks, and a task is a run of kernel calls. Each thread starts on its own
share of a phase's tasks, and then steals what others have not reached. None waits for a thread to
arrive, so a slow core only helps. Everything here is a table of 64-bit words.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from shoal.backends.cpu_acc.codegen.code import Code, Variable
from shoal.backends.cpu_acc.codegen.memory import Pointer, pointer_at
from shoal.backends.cpu_acc.codegen.values import I32, I64, Index, Value
from shoal.backends.cpu_acc.runtime import python_objects, repeated_call
from shoal.backends.cpu_acc.targets import Target

LINE = 16  # words apart, so that two threads' counters never share a cache line
_SPINS = 3000  # before a waiting thread yields its core
_FLUSH_TO_ZERO = 0x8000  # in x86's MXCSR: subnormal results would slow everything after them
_FUTEX = {"x86_64": 202, "aarch64": 98}
_WAIT, _WAKE = 128, 129
NOT_DENSE, WRONG_SIZE = -1, -2  # why `dispatch` ran nothing


class PoolField(IntEnum):
    """Words that a backend's threads share."""

    WORK = 0  # the address of `work`
    THREADS = 1
    WORKSPACES = 2  # the address of a list of addresses
    TASK_LIST = 3
    ARRAYS = 4  # the address of the items' inputs and outputs, as Python objects
    ITEMS = 5  # or 0, when threads share one item
    FIRST_EPOCH = 6  # counts phases over all calls
    FAILED = 7
    ARRAY_TYPE = 8
    CALLS = LINE  # counts calls; workers sleep on it
    IS_OPEN = LINE + 1
    IS_STOPPED = LINE + 2
    SLEEPING = LINE + 3
    INSIDE = 2 * LINE
    DONE = 3 * LINE  # tasks, over the phases of this call
    CLAIMS = 4 * LINE  # for each task, the epoch of the last phase that took it


class TaskListField(IntEnum):
    PHASES = 0
    FIRST_TASKS = 1  # the address of each phase's first task, and of the end
    FIRST_CALLS = 2  # likewise for each task
    CALLS = 3
    ARRAYS = 4  # for each item
    ARENA_BYTES = 5  # scratch memory follows the arena
    FRAME_WORDS = 6
    FLUSHES = 7  # 1 if subnormal results become zero on x86
    SIZES = 8  # the address of the bytes of each array of an item


# A call is a function, its four range limits, a count of arguments, the address of their
# (base, offset) pairs, and its two windows. A base is one of these, or the number of an array.
CALL_WORDS = 9
ABSOLUTE, ARENA, WINDOW_READ, WINDOW_WRITTEN = -1, -2, -3, -4


def sources(target: Target) -> list[str]:
    return [
        generate(target) for generate in (move, dispatch, work, worker_loop, repeated_call.source)
    ]


@cache
def move(target: Target) -> str:
    """A kernel whose ranges are a source, a destination and a size in scratch memory."""
    code = Code(target, 6)
    _, scratch, source, destination, nbytes, _ = code.parameters
    code.perform("memmove", scratch + destination, scratch + source, nbytes)
    return code.text()


@cache
def dispatch(target: Target) -> str:
    """A built-in `run(pool, task_list, tuple of arrays, items)`: not 0 if a kernel failed."""
    code = Code(target, 3)
    objects = [(pointer_at(code.parameters[1], I64) + at).load() for at in range(4)]
    *addresses, items = (_python("PyLong_AsLong", objects[at]) for at in (0, 1, 3))
    pool, task_list = (pointer_at(address, I64) for address in addresses)
    _check(code, pool, task_list, objects[2], items)
    interpreter = code.call("PyEval_SaveThread", items, pure=False)  # lets go of the GIL
    (pool + PoolField.TASK_LIST).store(task_list.address)
    (pool + PoolField.ARRAYS).store(python_objects.elements(objects[2]).address)
    (pool + PoolField.ITEMS).store(items)
    for word in PoolField.FAILED, PoolField.DONE:
        (pool + word).store(code.number(0))
    is_shared = ((pool + PoolField.THREADS).load() > 1) & (items.equals(1) ^ 1)
    with code.when(is_shared):
        _atomic("xchg", pool + PoolField.IS_OPEN, 1)
        _atomic("add", pool + PoolField.CALLS, 1)
        with code.when(_read(pool + PoolField.SLEEPING) > 0):
            _futex(pool + PoolField.CALLS, _WAKE, 2**31 - 1)
    _call(pool + PoolField.WORK, pool.address, code.number(0))
    with code.when(is_shared):
        _atomic("xchg", pool + PoolField.IS_OPEN, 0)
        with _spinning(code) as goes_on:
            goes_on.value = _read(pool + PoolField.INSIDE) > 0
    epoch = pool + PoolField.FIRST_EPOCH
    epoch.store(epoch.load() + (task_list + TaskListField.PHASES).load())
    code.perform("PyEval_RestoreThread", interpreter)
    code.leave(_python("PyLong_FromLong", (pool + PoolField.FAILED).load()))
    return code.text()


def _check(code: Code, pool: Pointer, task_list: Pointer, arrays: Value, items: Value) -> None:
    """Leaves unless the arrays are what the kernels expect."""
    each = (task_list + TaskListField.ARRAYS).load()

    def refuse(is_wrong: Value, reason: int) -> None:
        with code.when(is_wrong):
            code.leave(_python("PyLong_FromLong", code.number(reason)))

    count = (items > 0).select(items, 1)
    refuse(python_objects.length(arrays).equals(count * each) ^ 1, WRONG_SIZE)
    for item in code.range(0, count):
        for at in code.range(0, each):
            array = (python_objects.elements(arrays) + (item * each + at)).load()
            size = (_table(task_list + TaskListField.SIZES) + at).load()
            is_array = python_objects.type_of(array).equals((pool + PoolField.ARRAY_TYPE).load())
            refuse(is_array ^ 1, NOT_DENSE)
            refuse(python_objects.is_strided(array), NOT_DENSE)
            refuse(python_objects.nbytes(code, array).equals(size) ^ 1, WRONG_SIZE)


@cache
def worker_loop(target: Target) -> str:
    """`run(pool, thread)`: a worker's main loop. Thread 0 instead stops the workers."""
    code = Code(target, 2)
    pool, thread = pointer_at(code.parameters[0], I64), code.parameters[1]
    calls = pool + PoolField.CALLS
    with code.when(thread.equals(0)):
        _atomic("xchg", pool + PoolField.IS_STOPPED, 1)
        _atomic("add", calls, 1)
        _futex(calls, _WAKE, 2**31 - 1)
        code.leave(0)
    with code.repeat() as stays:
        seen = _read(calls)
        with code.when(_read(pool + PoolField.IS_STOPPED) > 0):
            code.leave(0)
        _atomic("add", pool + PoolField.INSIDE, 1)
        with code.when(_read(pool + PoolField.IS_OPEN) > 0):
            _call(pool + PoolField.WORK, pool.address, thread)
        _atomic("sub", pool + PoolField.INSIDE, 1)
        spins = Variable(code.number(0))
        with code.repeat() as is_idle:
            _pause(code)
            spins.value += 1
            with code.when(spins.value > _SPINS):
                _atomic("add", pool + PoolField.SLEEPING, 1)
                _futex(calls, _WAIT, seen & 0xFFFFFFFF)
                _atomic("sub", pool + PoolField.SLEEPING, 1)
            is_idle.value = _read(calls).equals(seen)
        stays.value = code.number(1, stays.value.dtype)
    return code.text()


@cache
def work(target: Target) -> str:
    """`run(pool, thread)`: one thread's part in one call."""
    code = Code(target, 2)
    pool, thread = pointer_at(code.parameters[0], I64), code.parameters[1]
    task_list, workspaces = _table(pool + PoolField.TASK_LIST), _table(pool + PoolField.WORKSPACES)
    items, threads = (pool + PoolField.ITEMS).load(), (pool + PoolField.THREADS).load()
    first_tasks, first_calls = (
        _table(task_list + TaskListField.FIRST_TASKS),
        _table(task_list + TaskListField.FIRST_CALLS),
    )
    shares_item = items.equals(0)
    arena = (workspaces + shares_item.select(thread.like(0), thread)).load()
    scratch = (workspaces + thread).load() + (task_list + TaskListField.ARENA_BYTES).load()
    frame = Pointer(
        code, code.assign(f"alloca i64, {(task_list + TaskListField.FRAME_WORDS).load()}"), I64
    )

    with _flushing(code, task_list + TaskListField.FLUSHES):
        for phase in code.range(0, (task_list + TaskListField.PHASES).load()):
            first = (first_tasks + phase).load()
            count = shares_item.select((first_tasks + (phase + 1)).load() - first, items)
            epoch, done = (
                (pool + PoolField.FIRST_EPOCH).load() + phase + 1,
                Variable(code.number(0)),
            )
            for task in _own_then_stolen(code, thread, threads, count):
                claim = pool + PoolField.CLAIMS + task * LINE
                with (
                    code.when(_read(claim) < epoch),
                    code.when(_atomic("max", claim, epoch) < epoch),
                ):
                    calls = first_calls + shares_item.select(first + task, 0)
                    item = shares_item.select(task.like(0), task)
                    arrays = (
                        _table(pool + PoolField.ARRAYS)
                        + item * (task_list + TaskListField.ARRAYS).load()
                    )
                    for number in code.range(calls.load(), (calls + 1).load()):
                        call = _table(task_list + TaskListField.CALLS) + number * CALL_WORDS
                        failure = _run(code, call, frame, arena, scratch, arrays)
                        with code.when(failure > 0):
                            _atomic("max", pool + PoolField.FAILED, failure)
                    done.value += 1
            _atomic("add", pool + PoolField.DONE, done.value)
            with _spinning(code) as goes_on:
                goes_on.value = shares_item & (_read(pool + PoolField.DONE) < first + count)
    return code.text()


def _own_then_stolen(code: Code, thread: Value, threads: Value, count: Value) -> Iterator[Value]:
    """All tasks: the thread's own from the front, and then the others' from the back."""
    start = (thread * count + threads - 1) // threads
    own = ((thread + 1) * count + threads - 1) // threads - start
    for turn in map(code.index, code.range(0, count)):
        stolen = start + own - 1 - turn
        yield (turn < own).select(start + turn, (stolen < 0).select(stolen + count, stolen))


def _run(
    code: Code, call: Pointer, frame: Pointer, arena: Value, scratch: Value, arrays: Pointer
) -> Value:
    pairs = _table(call + 6)
    for at in code.range(0, (call + 5).load()):
        kind, offset = (pairs + 2 * at).load(), (pairs + 2 * at + 1).load()
        window = scratch + (call + kind.equals(WINDOW_READ).select(kind.like(7), 8)).load()
        base = Variable(kind.equals(ARENA).select(arena, (kind < ARENA).select(window, 0)))
        with code.when(kind >= 0):
            base.value = python_objects.data((arrays + kind).load())
        (frame + at).store(base.value + offset)
    return _call(call, frame.address, scratch, *((call + word).load() for word in range(1, 5)))


def _table(word: Pointer) -> Pointer:
    return pointer_at(word.load(), I64)


def _call(word: Pointer, *arguments: Value) -> Value:
    return word.code.call(_table(word).name, arguments[0], *arguments, pure=False)


def _python(function: str, argument: Value) -> Value:
    return argument.code.call(function, argument, argument, pure=False)


def _read(word: Pointer) -> Value:
    return Value(word.code, word.code.assign(f"load atomic i64, {word} seq_cst, align 8"), I64)


def _atomic(operation: str, word: Pointer, operand: Index) -> Value:
    """Returns what was there."""
    code = word.code
    return Value(
        code, code.assign(f"atomicrmw {operation} {word}, {code.index(operand)} seq_cst"), I64
    )


def _futex(word: Pointer, operation: int, operand: Index) -> None:
    code = word.code
    arguments = _FUTEX[code.target.architecture], word.address, operation, operand, 0
    code.perform("syscall", *map(code.index, arguments))


def _pause(code: Code) -> None:
    if code.target.is_arm:
        code.perform("llvm.aarch64.isb", "i32 15")
    else:
        code.perform("llvm.x86.sse2.pause")


@contextmanager
def _spinning(code: Code) -> Iterator[Variable]:
    """Repeats a test. After a while it lets other threads have the core in between."""
    spins = Variable(code.number(0))
    with code.repeat() as goes_on:
        yield goes_on
        with code.when(goes_on.value):
            _pause(code)
            spins.value += 1
            with code.when(spins.value > _SPINS):
                code.perform("sched_yield")


@contextmanager
def _flushing(code: Code, flushes: Pointer) -> Iterator[None]:
    if code.target.is_arm:  # which is as quick with subnormal numbers
        yield
        return
    with code.at_entry():
        word = Pointer(code, code.assign("alloca i32"), I32)
    code.perform("llvm.x86.sse.stmxcsr", word)
    before = word.load()
    word.store(before | flushes.load().to(I32) * _FLUSH_TO_ZERO)
    code.perform("llvm.x86.sse.ldmxcsr", word)
    yield
    word.store(before)
    code.perform("llvm.x86.sse.ldmxcsr", word)
