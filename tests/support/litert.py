"""LiteRT's reference kernels, the oracle for TFLite models."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def invoked(model, arrays, keep_tensors=False, resolver=OpResolverType.BUILTIN_REF):
    """A fresh interpreter, so with no LSTM state, that has run a model's path or bytes once."""
    interpreter = Interpreter(
        model_content=model if isinstance(model, bytes) else Path(model).read_bytes(),
        experimental_op_resolver_type=resolver,
        experimental_preserve_all_tensors=keep_tensors,
        num_threads=1,
    )
    inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
    for detail, array in inputs:
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    for detail, array in inputs:
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return interpreter


def reference(model, *arrays):
    """The model's outputs, in order."""
    return _outputs(invoked(model, arrays))


def optimized(model, *arrays):
    """The same from LiteRT's optimised kernels, for the forms that the reference ones lack."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return _outputs(invoked(model, arrays, resolver=resolver))


def xnnpack(model, *arrays):
    """The same from LiteRT's default kernels, which alone have MediaPipe's custom operators."""
    return _outputs(invoked(model, arrays, resolver=OpResolverType.AUTO))


def _outputs(interpreter):
    return [
        np.empty(detail["shape"], detail["dtype"])  # LiteRT cannot hand over an empty tensor
        if 0 in detail["shape"]
        else interpreter.get_tensor(detail["index"])
        for detail in interpreter.get_output_details()
    ]


def reference_tensors(model, *arrays):
    """Every operator's inputs and outputs, by the names that Shoal's graph also uses."""
    interpreter = invoked(model, arrays, keep_tensors=True)
    return {
        detail["name"]: interpreter.get_tensor(detail["index"])
        for detail in interpreter.get_tensor_details()
        if _has_data(interpreter, detail)
    }


def _has_data(interpreter, detail):
    if not detail["name"] or detail["sparsity_parameters"]:
        return False
    try:
        interpreter.get_tensor(detail["index"])
    except ValueError:
        return False
    return True


def random_inputs(tensors, seed=0):
    """An array for each tensor, over its integer type's whole range. Dynamic sizes are 1."""
    random = np.random.default_rng(seed)
    return [random_array(random, [n or 1 for n in t.shape], t.dtype) for t in tensors]


def random_array(random, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = random.uniform(-1, 1, shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values, dtype)


def assert_matches(actual, expected, tolerance=1e-4):
    """Integers are equal; floats are within `tolerance` of the largest finite value."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind in "fc":
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(ours, theirs)
