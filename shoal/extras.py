"""Libraries that only some jobs need."""

import importlib
from typing import Any

from shoal.graph.errors import InputError

# For each package: its extra, and what needs it.
EXTRAS = {
    "huggingface_hub": ("hub", "a model written as hf:OWNER/NAME"),
    "pycocotools": ("coco", "--truth for a detector"),
    "tokenizers": ("text", "a text model"),
}


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra, purpose = EXTRAS[module.partition(".")[0]]
        raise InputError(f"{purpose} needs an extra: pip install 'shoal[{extra}]'") from error
