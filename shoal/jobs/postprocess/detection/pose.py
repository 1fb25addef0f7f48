"""What key points mean. Seventeen of them are taken to be COCO's, of a person."""

from collections.abc import Mapping
from typing import Any

MIN_SCORE = 0.5  # a weaker point is the model's guess at one that it cannot see

PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON = ["nose", *(f"{side}_{part}" for part in PAIRED for side in ("left", "right"))]
LIMBS = [
    (0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (6, 8), (7, 9), (8, 10),
    (5, 11), (6, 12), (11, 12), (11, 13), (12, 14), (13, 15), (14, 16),
]  # fmt: skip


def point_names(count: int) -> list[str]:
    return PERSON if count == len(PERSON) else list(map(str, range(count)))


def skeleton(count: int) -> list[tuple[int, int]]:
    return LIMBS if count == len(PERSON) else []


def visible_points(box: Mapping[str, Any]) -> dict[int, tuple[float, float]]:
    """By number. Some models give their points no score."""
    points = enumerate(box.get("keypoints", ()))
    return {at: (x, y) for at, (x, y, *score) in points if not score or score[0] >= MIN_SCORE}
