"""What a job computes. Each field is the `shoal run` flag of the same name."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from shoal.api.arguments import check_count
from shoal.graph.errors import InputError
from shoal.jobs.hook_files import HookFiles

FileName = str | os.PathLike[str]
TaskName = Literal["auto", "classify", "detect", "segment", "pose", "obb", "embed", "raw"]
DecoderName = Literal["yolov5", "yolov8", "end2end", "rtdetr", "yolox", "none"]
FormatName = Literal["coco", "yolo", "megadetector"]
CellType = Literal["text", "path", "file", "array"]
Resize = Literal["crop", "stretch", "letterbox"]

PHOTO_OPTIONS = ("mean", "std", "bgr", "resize", "crop_fraction")
BOX_OPTIONS = ("iou", "classes", "max_boxes")
SOUND_OPTIONS = ("sample_rate", "window", "hop")
MOST_SAMPLE_RATE = 10_000_000


@dataclass(frozen=True)
class JobOptions:
    task: TaskName = "auto"
    decoder: DecoderName | None = None
    top_k: int | None = None
    labels: FileName | None = None
    softmax: bool = False
    sigmoid: bool = False
    min_score: float | None = None
    iou: float | None = None
    classes: str | int | Sequence[str | int] | None = None  # names or numbers
    max_boxes: int | None = None
    output: str | Sequence[str] = ()
    fp16: bool = False

    column: str | None = None
    id_column: str | None = None
    column_type: CellType | None = None

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    bgr: bool = False
    resize: Resize | None = None
    crop_fraction: float | None = None

    sample_rate: int | None = None
    window: float | None = None  # these three in seconds
    hop: float | None = None
    every: float | None = None

    # "FILE.py:FUNCTION", or the function itself.
    preprocess: str | Callable[..., Any] | None = None
    postprocess: str | Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.task not in get_args(TaskName):
            raise InputError(f"--task must be one of {', '.join(get_args(TaskName))}")
        if self.resize not in (None, *get_args(Resize)):
            raise InputError(f"--resize must be one of {', '.join(get_args(Resize))}")
        if self.decoder not in (None, *get_args(DecoderName)):
            raise InputError(f"--decoder must be one of {', '.join(get_args(DecoderName))}")
        if self.column_type not in (None, *get_args(CellType)):
            raise InputError(f"--column-type must be one of {', '.join(get_args(CellType))}")
        if self.column is None:
            self.refuse("id_column", "column_type", because="no --column is given")
        check_count(self.top_k, "--top-k")
        check_count(self.max_boxes, "--max-boxes")
        check_count(self.sample_rate, "--sample-rate")
        if (self.sample_rate or 0) > MOST_SAMPLE_RATE:
            raise InputError(f"--sample-rate must be at most {MOST_SAMPLE_RATE:,}")
        for name in ("window", "hop", "every"):
            if (seconds := getattr(self, name)) is not None and not 0 < seconds < 1e9:
                raise InputError(
                    f"{flag(name)} must be a positive number of seconds, not {seconds}"
                )
        if self.softmax and self.sigmoid:
            raise InputError("--softmax and --sigmoid exclude each other")
        if self.iou is not None and not 0 <= self.iou <= 1:
            raise InputError(f"--iou must be from 0 to 1, not {self.iou}")
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= 1:
            raise InputError(f"--crop-fraction must be in (0, 1], not {self.crop_fraction}")
        if self.min_score is not None and not math.isfinite(self.min_score):
            raise InputError(f"--min-score must be a finite number, not {self.min_score}")

    @cached_property
    def hook_files(self) -> dict[Path, HookFiles]:
        """Those that have been loaded for the hooks."""
        return {}

    def given(self, *names: str) -> list[str]:
        """The flags, among those named, that were not left out."""
        return [
            flag(name) for name in names if getattr(self, name) is not getattr(JobOptions, name)
        ]

    def refuse(self, *names: str, because: str) -> None:
        """An option that would have no effect is a mistake worth hearing of."""
        if flags := self.given(*names):
            raise InputError(f"{flags[0]} does not apply: {because}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
