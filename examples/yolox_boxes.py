r"""A detector as two hooks. It reads YOLOX, as the built-in `--decoder yolox` does.

    shoal run yolox_nano.onnx photos -o boxes.jsonl \
        --preprocess examples/yolox_boxes.py:prepare --postprocess examples/yolox_boxes.py:boxes

Both functions run on the boards. A row's `index` is one of COCO's 80 classes.
"""

import numpy as np

from shoal import Prepared
from shoal.jobs import Fit

SIZE = 416  # of the Nano and Tiny models; the larger ones take 640
STRIDES = (8, 16, 32)
MIN_SCORE = 0.35
MAX_OVERLAP = 0.45

fit = Fit((SIZE, SIZE), resize="letterbox")

# The model predicts one box for each cell of three grids: here, each cell's x, y and stride.
cells = np.array([(x, y, s) for s in STRIDES for y, x in np.ndindex(SIZE // s, SIZE // s)])


def prepare(file: bytes) -> Prepared:
    pixels, frame = fit(file)
    return Prepared(pixels[..., ::-1].transpose(2, 0, 1).astype(np.float32), context=frame)


def boxes(outputs: dict, frame) -> dict:
    ((predictions,),) = outputs.values()  # [cell, (x, y, width, height, objectness, *classes)]
    centres = (predictions[:, :2] + cells[:, :2]) * cells[:, 2:]
    halves = np.exp(predictions[:, 2:4]) * cells[:, 2:] / 2
    corners = frame.to_pixels(np.hstack([centres - halves, centres + halves]) / SIZE)
    scores = predictions[:, 4] * predictions[:, 5:].max(axis=1)
    found = []
    for cell in sorted(np.flatnonzero(scores >= MIN_SCORE), key=lambda cell: -scores[cell]):
        index, box = predictions[cell, 5:].argmax(), corners[cell].round(1)
        if all(f["index"] != index or overlap(f["box"], box) <= MAX_OVERLAP for f in found):
            found.append({"index": index, "score": scores[cell], "box": box})
    return {"boxes": found}


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Intersection over union."""
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / max(np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared, 1e-9)
