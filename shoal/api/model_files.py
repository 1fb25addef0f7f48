"""Finds the file that a MODEL argument means: itself, one in a folder, or one on Hugging Face."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from types import ModuleType

from shoal.api.import_cache import imported
from shoal.extras import import_extra
from shoal.graph.errors import ModelError
from shoal.graph.model import Model
from shoal.wording import listing

HUB_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/(.+))?")
SUFFIXES = (".onnx", ".tflite")
USUAL = ("model.onnx", "onnx/model.onnx", "model.tflite")
# What describes a model, at the top of its repository or one folder down.
CONFIGS = ("*config*.json", "*modules.json", "*tokenizer.json", "*vocab.txt")


def load(
    source: str | os.PathLike[str] | bytes,
    signature: str | None = None,
    *,
    stateful: bool | None = None,
) -> Model:
    """Reads a `.tflite` or `.onnx` model: a file, its bytes, its folder, or `hf:OWNER/NAME`.

    `signature` chooses among the entry points of a TFLite file that has several. `stateful` says
    whether its variables last between calls, which is otherwise judged from its operators.
    """
    found = _find(source) if isinstance(source, str | os.PathLike) else source
    return imported(found, signature, stateful)


def _find(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    name = os.fspath(source)
    if name.startswith("hf:") and not os.path.exists(name):  # noqa: PTH110 - never raises
        return _download(name)
    if not os.path.isdir(name):  # noqa: PTH112 - likewise, and "" is no folder
        return source
    return Path(name, _choose(_files(Path(name)), name))


def _files(folder: Path) -> list[str]:
    paths = (*folder.glob("*"), *folder.glob("onnx/*"))
    return [str(path.relative_to(folder)) for path in paths if not path.name.startswith(".")]


def _choose(files: list[str], where: str) -> str:
    models = sorted(file for file in files if PurePosixPath(file).suffix.lower() in SUFFIXES)
    if usual := [file for file in USUAL if file in models]:
        return usual[0]
    if len(models) > 1:
        raise ModelError(
            f"{where} holds several models ({listing(models)}): name one, as in "
            f"{where.rstrip('/')}/{models[0]}"
        )
    if not models:
        export = ": export one first, as `optimum-cli export onnx` does" * ("config.json" in files)
        raise ModelError(f"{where} holds no .onnx or .tflite file{export}")
    return models[0]


def _download(name: str) -> Path:
    """Into the hub's own cache, which serves again where the hub is out of reach."""
    if not (match := HUB_NAME.fullmatch(name)) or ".." in name.split("/"):
        raise ModelError(f"{name} is not hf:OWNER/NAME, or hf:OWNER/NAME/FILE")
    hub = import_extra("huggingface_hub", "hub", "a model written as hf:OWNER/NAME")
    repository, file = match.groups()
    try:
        file = file or _choose(_listed(hub, repository), name)
        # The pattern takes in the model's external data.
        patterns = [*CONFIGS, f"{glob.escape(file)}*"]
        folder = hub.snapshot_download(repository, allow_patterns=patterns)
    except ModelError:
        raise
    except Exception as error:  # the library lets through those of its HTTP client
        cause = next((line for line in str(error).splitlines() if line.strip()), repr(error))
        raise ModelError(f"cannot download {name}: {cause}") from error
    if not Path(folder, file).is_file():
        raise ModelError(f"hf:{repository} has no file {file}")
    return Path(folder, file)


def _listed(hub: ModuleType, repository: str) -> list[str]:
    """Only the cache can be listed offline."""
    cached = _files(Path(hub.snapshot_download(repository, allow_patterns=list(CONFIGS))))
    return cached if set(cached) & set(USUAL) else list(hub.list_repo_files(repository))
