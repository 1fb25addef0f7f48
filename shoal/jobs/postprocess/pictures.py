"""--draw and --crops. They run beside the backend, where the photo already is."""

import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from shoal.jobs.postprocess.drawing import JPEG_SIDE, Drawing
from shoal.jobs.postprocess.tasks import Answer, Outputs, SideFile, Task
from shoal.jobs.preprocess.decoding.photo import Size, as_image, decode
from shoal.jobs.preprocess.resize import Photo

COMMENT = b"Made by Shoal"  # in each JPEG, so that starting over removes no other
QUALITY = 90
MOST_AREA = 4  # of a crop, in areas of its photo


@dataclass(frozen=True)
class WithPictures:
    task: Task
    draws: bool
    crops: bool
    max_pixels: int

    def __call__(self, outputs: Outputs, context: Photo) -> Answer:
        answer = self.task(outputs, context)
        return answer._replace(files=(*answer.files, *self._pictures(answer, context)))

    def _pictures(self, answer: Answer, context: Photo) -> Iterator[SideFile]:
        boxes = answer.fields.get("boxes", [])
        if not (self.draws or boxes):
            return
        photo, size = self._photo(context)
        if self.crops:
            for at, box in enumerate(boxes):
                yield SideFile("crop", _jpeg(_crop(photo, box, photo.width / size[0])), at)
        if self.draws:
            drawing = Drawing(photo, size)
            for mask in answer.files:
                drawing.add_mask(Image.open(io.BytesIO(mask.data)), answer.fields["classes"])
            drawing.add_boxes(boxes)
            yield SideFile("drawing", _jpeg(drawing.image))

    def _photo(self, context: Photo) -> tuple[Image.Image, Size]:
        """It is decoded again only if the model got it reduced, or in grey."""
        if context.image is None:
            assert context.data is not None
            image, size = decode(context.data, "RGB", self.max_pixels, self._scale)
            return as_image(image), size
        photo = as_image(context.image)
        # A batch that runs again must find it as it was.
        return photo.copy() if self.draws and photo is context.image else photo, photo.size

    def _scale(self, size: Size) -> float:
        """A JPEG over the limit on pixels can be read only at a reduced size."""
        halvings = math.ceil(math.log(math.prod(size) / self.max_pixels, 4))
        return 0.5 ** max(halvings, 0)


def _crop(photo: Image.Image, box: Mapping[str, Any], scale: float) -> Image.Image:
    """A rotated box is turned upright."""
    if "angle" in box:
        first, right, last, below = ((x * scale, y * scale) for x, y in box["polygon"])
        size = _bounded(math.dist(first, right), math.dist(first, below), photo)
        corners = (*first, *below, *last, *right)
        return photo.transform(size, Image.Transform.QUAD, corners, Image.Resampling.BILINEAR)
    left, top, right, bottom = (round(value * scale) for value in box["box"])
    left, top = min(left, photo.width - 1), min(top, photo.height - 1)
    crop = photo.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    size = _bounded(*crop.size, photo)
    return crop if size == crop.size else crop.resize(size)


def _bounded(width: float, height: float, photo: Image.Image) -> Size:
    """A JPEG's sides have a limit, and a rotated box may lie mostly beyond a narrow photo."""
    width, height = max(1, width), max(1, height)
    room = MOST_AREA * photo.width * photo.height / (width * height)
    scale = min(1, JPEG_SIDE / max(width, height), math.sqrt(room))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=QUALITY, subsampling=0, comment=COMMENT)
    return file.getvalue()
