"""The Open Inference Protocol's requests and responses, with Triton's extensions.

A body is JSON. With binary tensors, their bytes follow it, little-endian and in its order.
"""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from shoal.api.arguments import Priority
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model
from shoal.serve.metadata import DATATYPES, PRIORITY_LEVELS, VERSION

JSON_LENGTH = "inference-header-content-length"
JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
}  # by kind; others are floats

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Message = TypeVar("Message")

_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class Schedule(Struct, frozen=True):
    """In both, 0 means the default."""

    priority: Annotated[int, Meta(ge=0)] = 0
    timeout: Count = 0  # microseconds

    @property
    def level(self) -> Priority:
        return PRIORITY_LEVELS[: self.priority][-1] if self.priority else "medium"

    @property
    def deadline(self) -> float | None:
        return self.timeout / 1e6 or None


class RequestParameters(Schedule, frozen=True):
    binary_data_output: bool = False
    sequence_id: int | Annotated[str, Meta(max_length=256)] = 0
    sequence_start: bool = False
    sequence_end: bool = False


class TensorParameters(Struct, frozen=True):
    binary_data_size: Count | None = None  # of an input
    binary_data: bool | None = None  # of an output
    classification: int = 0
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            extension = "classification" if self.classification else "shared memory"
            raise ValueError(f"Triton's {extension} extension is not supported")


class Output(Struct):
    name: str
    parameters: TensorParameters | None = None


class Input(Struct):
    name: str
    shape: Annotated[list[Count], Meta(max_length=32)]
    datatype: str
    data: list[Any] | None = None
    parameters: TensorParameters | None = None


class Header(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: RequestParameters | None = None


class InferRequest(NamedTuple):
    """All but its tensors, which the server does not keep."""

    id: str | None
    parameters: RequestParameters
    outputs: dict[str, bool]  # whether each is wanted as binary


def convert(value: object, kind: type[Message], what: str, strict: bool = True) -> Message:
    try:
        return msgspec.convert(value, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{what} is not valid: {error}") from error


def parse(text: bytes, kind: type[Message], what: str) -> Message:
    try:
        value = json.loads(text)  # unlike msgspec, it reads the NaN that Triton's clients write
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}") from error
    return convert(value, kind, what)


def decode_request(
    body: bytes, json_length: str | None, model: Model
) -> tuple[InferRequest, dict[str, Array]]:
    """Also gives its inputs, whose shapes the network checks."""
    end = len(body) if json_length is None else convert(json_length, int, JSON_LENGTH, False)
    if not 0 <= end <= len(body):
        raise InputError(f"{JSON_LENGTH} is {end}, but the body has {len(body):,} bytes")
    header, rest = parse(body[:end], Header, "the request"), memoryview(body)[end:]
    tensors = {tensor.name: tensor for tensor in model.inputs}
    if sorted(given := [input.name for input in header.inputs]) != sorted(tensors):
        raise InputError(f"the model's inputs are {list(tensors)}, not {given}")
    inputs = {}
    for input in header.inputs:
        inputs[input.name], rest = _decode_input(input, tensors[input.name], rest)
    if rest:
        raise InputError(f"{len(rest):,} bytes follow the JSON that no binary_data_size counts")
    parameters = header.parameters or RequestParameters()
    return InferRequest(header.id, parameters, _wanted(header, parameters, model)), inputs


def _wanted(header: Header, parameters: RequestParameters, model: Model) -> dict[str, bool]:
    every = {tensor.name: parameters.binary_data_output for tensor in model.outputs}
    wanted = {}
    for output in header.outputs or ():
        if output.name not in every:
            raise InputError(f"the model's outputs are {list(every)}, not {output.name!r}")
        is_binary = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = every[output.name] if is_binary is None else is_binary
    return wanted or every


def _decode_input(input: Input, tensor: Tensor, rest: memoryview) -> tuple[Array, memoryview]:
    """Also gives the bytes that it leaves."""
    what, size = f"input {input.name!r}", input.parameters and input.parameters.binary_data_size
    if input.datatype != DATATYPES[tensor.dtype]:
        raise InputError(f"{what} must be {DATATYPES[tensor.dtype]}, not {input.datatype}")
    if size is None and input.data is not None:
        return _from_json(input.data, input.shape, tensor.dtype, what), rest
    if not isinstance(size, int) or input.data is not None:
        raise InputError(f"{what} needs either data or a binary_data_size")
    if size > len(rest):
        raise InputError(f"{what} has {size:,} bytes, but only {len(rest):,} follow the JSON")
    return from_bytes(rest[:size], input.shape, tensor.dtype, what), rest[size:]


def from_bytes(
    data: bytes | memoryview, shape: list[int], dtype: np.dtype[Any], what: str
) -> Array:
    if len(data) != (nbytes := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{what} has {len(data):,} bytes, but its shape {shape} needs {nbytes:,}")
    # Kernels rely on a bool being 0 or 1.
    flat = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return _reshaped(flat, shape, what)


def _from_json(data: list[Any], shape: list[int], dtype: np.dtype[Any], what: str) -> Array:
    """`data` is flat, or nested as the shape is."""
    if data and isinstance(data[0], list):
        nested = np.array(data, object)
        if list(nested.shape) != shape:
            raise InputError(f"{what} has shape {shape}, but its data nest as {list(nested.shape)}")
        data = nested.ravel().tolist()
    if len(data) != (size := math.prod(shape)):
        raise InputError(f"{what} has {len(data):,} values, but its shape {shape} needs {size:,}")
    if wrong := set(map(type, data)) - JSON_TYPES.get(dtype.kind, {int, float}):
        value = next(value for value in data if type(value) in wrong)
        raise InputError(f"{what} is {DATATYPES[dtype]}, which cannot hold {json.dumps(value)}")
    try:
        with np.errstate(over="raise"):
            return _reshaped(np.array(data, dtype), shape, what)
    except (ArithmeticError, TypeError) as error:
        raise InputError(f"{what} has a value out of the range of {DATATYPES[dtype]}") from error


def _reshaped(flat: Array, shape: list[int], what: str) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError as error:  # a size of 0 beside huge ones
        raise InputError(f"{what} cannot have shape {shape}") from error


def encode_response(
    name: str, request: InferRequest, outputs: Mapping[str, Array]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow."""
    described: list[dict[str, Any]] = []
    binary = []
    for output, is_binary in request.outputs.items():
        array = outputs[output]
        entry: dict[str, Any] = {
            "name": output,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if is_binary:
            described.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
            binary.append(array.tobytes())
        else:
            described.append(entry | {"data": array.ravel().tolist()})
    id: dict[str, Any] = {} if request.id is None else {"id": request.id}
    response = {"model_name": name, "model_version": VERSION, **id, "outputs": described}
    text = _encoder.encode(response).encode()
    return b"".join([text, *binary]), len(text) if binary else None
