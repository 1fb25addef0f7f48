"""Draws a row on its photo. Lines and letters grow with the photo, and a small one is enlarged."""

import colorsys
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from shoal.jobs.postprocess.detection.pose import skeleton, visible_points
from shoal.jobs.postprocess.tasks import MASK_CLASSES
from shoal.jobs.preprocess.decoding.photo import Size

LONG_SIDE, SHORT_SIDE = 640, 48  # at least, in pixels
JPEG_SIDE = 65_500  # at most
MIN_LETTERS = 14  # their height, in pixels
LABEL_LENGTH = 32
OPACITY = 115  # of a mask, out of 255
GOLDEN = (math.sqrt(5) - 1) / 2

Colour = tuple[int, int, int]
Point = tuple[float, float]
Found = Mapping[str, Any]  # a box, or a class of a mask, as a row has it


class Tag(NamedTuple):
    text: str
    colour: Colour
    box: tuple[float, float, float, float]

    def overlap(self, other: "Tag") -> float:
        a, b = self.box, other.box
        return math.prod(max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))


class Drawing:
    def __init__(self, photo: Image.Image, size: Size) -> None:
        """Draws on `photo` itself where it can. Rows count in pixels of `size`."""
        short, long = sorted(photo.size)
        zoom = min(max(1, LONG_SIDE / long, SHORT_SIDE / short), JPEG_SIDE / long)
        width, height = (max(1, round(side * zoom)) for side in photo.size)
        self.image = photo if zoom == 1 else photo.resize((width, height))
        self._scale = width / size[0], height / size[1]
        self._letters = max(MIN_LETTERS, round(math.sqrt(width * height) / 40))
        self._line = round(self._letters / 5)
        self._font = ImageFont.load_default(self._letters)
        self._pen = ImageDraw.Draw(self.image, "RGBA")

    def add_boxes(self, boxes: Sequence[Found]) -> None:
        """The best come first, and are drawn on top."""
        for box in reversed(boxes):
            if "polygon" in box and "angle" not in box:
                self._pen.polygon(self._placed(box["polygon"]), (*colour(box["index"]), OPACITY))
        for box in reversed(boxes):
            corners = self._corners(box)
            self._pen.line([*corners, *corners[:2]], colour(box["index"]), self._line, "curve")
            self._add_points(box)
        tags: list[Tag] = []
        for box in boxes:
            tags.append(self._box_tag(box, tags))
        self._add_tags(reversed(tags))

    def add_mask(self, mask: Image.Image, classes: Sequence[Found]) -> None:
        """With a legend, largest class first. Class 0 stays clear if it is the background."""
        shown = [found for found in classes if not _is_background(found)]
        palette = bytearray(4 * MASK_CLASSES)
        for index in (found["index"] for found in shown):
            palette[4 * index : 4 * index + 4] = (*colour(index), OPACITY)
        mask = mask.resize(self.image.size, Image.Resampling.NEAREST)
        mask.putpalette(palette, "RGBA")
        layer = mask.convert("RGBA")
        self.image.paste(layer, mask=layer)
        shown.sort(key=lambda found: -found["pixels"])
        self._add_tags(
            self._tag(_name(found), found, (0, line * self._tag_height))
            for line, found in enumerate(shown[: self.image.height // self._tag_height])
        )

    @property
    def _tag_height(self) -> int:
        return self._letters + 2 * self._line

    def _placed(self, points: Iterable[Sequence[float]]) -> list[Point]:
        return [(x * self._scale[0], y * self._scale[1]) for x, y in points]

    def _corners(self, box: Found) -> list[Point]:
        if "angle" in box:
            return self._placed(box["polygon"])
        left, top, right, bottom = box["box"]
        return self._placed([(left, top), (right, top), (right, bottom), (left, bottom)])

    def _add_points(self, box: Found) -> None:
        seen = visible_points(box)
        points = dict(zip(seen, self._placed(seen.values()), strict=True))
        for start, end in skeleton(len(box.get("keypoints", ()))):
            if start in points and end in points:
                self._pen.line([points[start], points[end]], "white", self._line)
        for number, point in points.items():
            self._pen.circle(point, 1.7 * self._line, colour(number), "black", self._line // 2)

    def _box_tag(self, box: Found, others: Sequence[Tag]) -> Tag:
        """Above the box, or else wherever on its edge it covers the least of the others."""
        corners = self._corners(box)
        text, height = f"{_name(box)}  {box['score']:.2f}", self._tag_height
        highest, lowest = (pick(corners, key=lambda p: (p[1], p[0])) for pick in (min, max))
        left, top = highest[0] - self._line // 2, highest[1]
        low = lowest[0] if "angle" in box else left
        places = [(left, top - height), (left, top), (low, lowest[1] - height), (low, lowest[1])]
        tags = (self._tag(text, box, place) for place in places)
        return min(tags, key=lambda tag: sum(map(tag.overlap, others)))

    def _tag(self, text: str, found: Found, corner: Point) -> Tag:
        """Moved onto the picture."""
        width, height = self._font.getlength(text) + 4 * self._line, self._tag_height
        left = max(0, min(corner[0], self.image.width - width))
        top = max(0, min(corner[1], self.image.height - height))
        return Tag(text, colour(found["index"]), (left, top, left + width, top + height))

    def _add_tags(self, tags: Iterable[Tag]) -> None:
        for text, fill, (left, top, right, bottom) in tags:
            self._pen.rectangle((left, top, right, bottom), fill)
            middle = (left + right) / 2, (top + bottom) / 2
            self._pen.text(middle, text, "black", self._font, anchor="mm")


def colour(index: int) -> Colour:
    """Light enough for black letters. Neighbouring classes get hues that are far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + index * GOLDEN) % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _is_background(found: Found) -> bool:
    return found["index"] == 0 and "background" in (found["label"] or "background").casefold()


def _name(found: Found) -> str:
    """Pillow's own font has only ASCII, so accents go, and other scripts give the number."""
    letters = unicodedata.normalize("NFKD", found["label"] or "")
    name = " ".join("".join(c for c in letters if not unicodedata.combining(c)).split())
    if not (name and name.isascii() and name.isprintable()):
        return f"class {found['index']}"
    return name if len(name) <= LABEL_LENGTH else name[: LABEL_LENGTH - 3] + "..."
