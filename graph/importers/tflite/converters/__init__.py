"""One small function for each TFLite operator, by family. Importing them registers them."""

from shoal.graph.importers.tflite.converters import (  # noqa: F401
    audio,
    control,
    detection,
    elementwise,
    hadamard,
    indexing,
    layers,
    layout,
    mediapipe,
    recurrent,
    reductions,
    slicing,
    spatial,
    svdf,
)
