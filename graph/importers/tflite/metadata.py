"""What a publisher embeds: a second FlatBuffer that describes the tensors, and a ZIP of files."""

import io
import zipfile
import zlib
from collections.abc import Sequence

from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.file import File
from shoal.graph.importers.tflite.flatbuffer import Schema, Table
from shoal.graph.ir import Tensor
from shoal.graph.model import Metadata

# The fields that Shoal uses, and those before them. Metadata changes no result of the model.
_SCHEMA = Schema(
    {
        "Model": "_name:string _description:string _version:string subgraphs:[SubGraph]",
        "SubGraph": "_name:string _description:string inputs:[Tensor] outputs:[Tensor]",
        "Tensor": """name:string _description:string _dimensions:[uint] content:Content
            process_units:[ProcessUnit] _stats:uint files:[File]""",
        "Content": "properties:Properties",
        "Audio": "sample_rate:uint",
        "ProcessUnit": "options:Options",
        "Normalization": "mean:[float] std:[float]",
        "File": "name:string _description:string type:byte",
    },
    {},
    {"Options": {1: "Normalization"}, "Properties": {4: "Audio"}},
)
_LABEL_FILES = 2, 3  # the types of those that name an axis's entries, or a tensor's values
_LONGEST_LABEL_FILE = 64 << 20


def read_metadata(file: File, outputs: Sequence[Tensor]) -> Metadata:
    data = file.metadata("TFLITE_METADATA")
    subgraphs = _SCHEMA.root("Model", data).subgraphs if data else []
    if not subgraphs:
        return Metadata()
    mean, std = _normalization(subgraphs[0].inputs)
    described = dict(zip((t.name for t in outputs), subgraphs[0].outputs, strict=False))
    labels = {name: _labels(file.data, tensor) for name, tensor in described.items()}
    names = {name: tensor.name for name, tensor in described.items()}
    return Metadata(
        mean,
        std,
        {name: value for name, value in labels.items() if value},
        {name: value for name, value in names.items() if value},
        _sound_properties(subgraphs[0].inputs),
    )


def _sound_properties(inputs: Sequence[Table]) -> dict[str, str]:
    """Under the name that ONNX files give it."""
    audio = inputs[0].content and inputs[0].content.properties if inputs else None
    is_given = audio and audio.table_name == "Audio" and audio.sample_rate
    return {"sample_rate": str(audio.sample_rate)} if audio and is_given else {}


def _normalization(inputs: Sequence[Table]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    for options in (unit.options for unit in (inputs[0].process_units if inputs else ())):
        if options and options.table_name == "Normalization":
            return tuple(options.mean.tolist()), tuple(options.std.tolist())
    return (), ()


def _labels(data: bytes | memoryview, tensor: Table) -> tuple[str, ...]:
    """From the first label file: any others are translations. Some tools strip the ZIP."""
    names = [file.name for file in tensor.files if file.type in _LABEL_FILES]
    if not names or not zipfile.is_zipfile(io.BytesIO(data)):
        return ()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if names[0] not in archive.namelist():
                return ()
            with archive.open(names[0]) as member:
                content = member.read(_LONGEST_LABEL_FILE + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ModelError(f"its label file {names[0]!r} is damaged: {error}") from error
    if len(content) > _LONGEST_LABEL_FILE:
        raise ModelError(f"its label file {names[0]!r} has over {_LONGEST_LABEL_FILE} bytes")
    return tuple(line.decode("utf-8-sig", "replace").strip() for line in content.splitlines())
