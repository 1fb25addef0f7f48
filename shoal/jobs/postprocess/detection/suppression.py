"""Non-maximum suppression. Boxes come best first, and only those of one group compete."""

import numpy as np

from shoal.graph.ir import Array

BLOCK = 256  # rotated boxes that are compared at a time
TINY = 1e-9


def suppress(boxes: Array, groups: Array, iou: float, most: int) -> Array:
    """The indices of boxes that overlap no better box that is itself kept."""
    left, top, right, bottom = np.ascontiguousarray(boxes.T)
    areas = (right - left) * (bottom - top)
    kept: list[int] = []
    remaining = np.ones(len(boxes), bool)
    while len(kept) < most and remaining.any():
        best = int(remaining.argmax())
        kept.append(best)
        width = np.minimum(right, right[best]) - np.maximum(left, left[best])
        height = np.minimum(bottom, bottom[best]) - np.maximum(top, top[best])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        remaining &= (shared <= iou * (areas + areas[best] - shared)) | (groups != groups[best])
        remaining[best] = False
    return np.array(kept, np.intp)


def suppress_rotated(boxes: Array, angles: Array, groups: Array, iou: float, most: int) -> Array:
    """The indices of boxes that overlap no better box, whether or not that one is kept.

    Each box, in pixels, stands for a Gaussian with the same moments. The overlap of two is one
    less their Hellinger distance: "probabilistic IoU" (Llerena et al., 2021).
    """
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    along, across = (boxes[:, 2:] - boxes[:, :2]).T ** 2 / 12
    cos, sin = np.cos(angles), np.sin(angles)
    covariance = np.stack(
        [
            along * cos**2 + across * sin**2,
            along * sin**2 + across * cos**2,
            (along - across) * cos * sin,
        ]
    )
    spread = np.sqrt(along * across)  # the root of its determinant
    kept: list[int] = []
    for start in range(0, len(boxes), BLOCK):
        new = np.arange(start, min(start + BLOCK, len(boxes)))
        better = np.arange(new[-1])
        row, b = np.nonzero((groups[new, None] == groups[better]) & (better < new[:, None]))
        a = new[row]
        xx, yy, xy = (covariance[:, a] + covariance[:, b]) / 2
        dx, dy, determinant = x[a] - x[b], y[a] - y[b], np.maximum(xx * yy - xy**2, TINY)
        mahalanobis = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / determinant
        bhattacharyya = np.sqrt(spread[a] * spread[b] / determinant) * np.exp(-mahalanobis / 8)
        overlap = 1 - np.sqrt(np.maximum(1 - bhattacharyya, 0))
        kept += np.setdiff1d(new, a[overlap > iou]).tolist()
        if len(kept) >= most:
            break
    return np.array(kept[:most], np.intp)
