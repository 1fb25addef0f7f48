"""ONNX's operators in terms of Shoal's, by family. Importing a family registers it."""

from shoal.graph.importers.onnx.converters import (  # noqa: F401
    attention,
    blockwise,
    control,
    convolution,
    decoders,
    deformable,
    elementwise,
    generators,
    indexing,
    layout,
    linear,
    normalization,
    qlinear,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    signal,
)
