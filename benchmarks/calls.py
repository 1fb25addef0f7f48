"""What one call costs: Shoal's `run` against LiteRT's set, invoke and get, on one thread.

    python benchmarks/calls.py [--quick]

The sums compute next to nothing, so their times are the calls' own. The two runtimes take turns.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from time import thread_time
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from cpu_suite import CORPUS, random_inputs

import shoal
from shoal.graph.ir import Array

TURN_SECONDS = 0.02

Call = Callable[[], object]


def sums(count: int) -> bytes:
    """A file that doubles each of so many inputs."""
    tensors = [schema.TensorT([1, 4], name=f"t{at}") for at in range(2 * count)]
    operators = [schema.OperatorT(0, [at, at], [count + at]) for at in range(count)]
    ends = list(range(count)), list(range(count, 2 * count))
    graph = schema.SubGraphT(tensors, *ends, operators)
    model = schema.ModelT(3, [schema.OperatorCodeT()], [graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def in_litert(data: bytes, item: Mapping[str, Array], feedback: Mapping[str, str]) -> Call:
    """The leanest loop that a user would write."""
    interpreter = Interpreter(model_content=data, num_threads=1)
    interpreter.allocate_tensors()
    inputs = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    outputs = {detail["name"]: detail["index"] for detail in interpreter.get_output_details()}
    given = [(inputs[name], array) for name, array in item.items()]
    fed = [(outputs.pop(source), inputs[target]) for source, target in feedback.items()]
    wanted = list(outputs.values())
    put, invoke, get = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor

    def call() -> None:
        for index, array in given:
            put(index, array)
        invoke()
        for index in wanted:
            get(index)
        for source, target in fed:
            put(target, get(source))

    return call


def seconds_each(call: Call, count: int) -> float:
    start = thread_time()
    for _ in range(count):
        call()
    return (thread_time() - start) / count


def row(name: str, data: bytes, form: str, feedback: Mapping[str, str], turns: int) -> str:
    net = shoal.compile(data, ["CpuAcc"], threads=1)
    given = zip(net.inputs, random_inputs(net.model), strict=True)
    named = {t.name: array for t, array in given if t.name not in feedback.values()}
    arrays = list(named.values())
    item: Any = {"array": arrays[0], "list": arrays, "dict": named}[form]
    ours = partial((net.stream(feedback) if feedback else net).run, item)
    contenders = ours, in_litert(data, named, feedback)
    count = max(round(TURN_SECONDS / seconds_each(ours, 100)), 1)
    times = np.array([[seconds_each(call, count) for call in contenders] for _ in range(turns)])
    ours_us, theirs_us = np.median(times, axis=0) * 1e6
    ratio = median(times[:, 1] / times[:, 0])
    return f"| {name} | {form} | {ours_us:.2f} us | {theirs_us:.2f} us | {ratio:.2f} |"


def cases() -> Iterator[tuple[str, bytes, str, Mapping[str, str]]]:
    yield from (("one sum", sums(1), form, {}) for form in ("array", "list", "dict"))
    yield from (("three sums", sums(3), form, {}) for form in ("list", "dict"))
    yield "two sums, one fed back", sums(2), "array", {"t3": "t1"}
    for name, file, feedback in (
        ("microWakeWord", "microwakeword_okay_nabu.tflite", {}),
        ("DTLN, fed back", "dtln2_dynrange.tflite", {"Identity_1": "input_5"}),
    ):
        if (path := CORPUS / "recent" / file).exists():
            yield name, path.read_bytes(), "array", feedback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    turns = 1 if parser.parse_args().quick else 25
    print("| model | item | Shoal | LiteRT | speed-up |")
    print("|---|---|---:|---:|---:|")
    for case in cases():
        print(row(*case, turns))


if __name__ == "__main__":
    main()
