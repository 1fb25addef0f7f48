"""The contract between Shoal and a device. Built-in backends and plug-ins share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, Graph, Node, Tensor
from shoal.graph.model import Variable

API_VERSION = (1, 0)

Program = Callable[..., Sequence[Array]]
"""A compiled subgraph: `program(*inputs)` gives its outputs, which belong to the caller.

It may also have `batch(items)`, from a list of input lists to a list of output lists, and
`close()`. Inputs may be read-only, unaligned or not contiguous.
"""

RepeatedCall = Callable[..., Sequence[Array] | None]
"""From a built-in program's `repeated(arrays)`: a quicker call for inputs like those.

It checks whatever it is given. For anything else, and on any failure, it returns None.
"""


@dataclass(frozen=True)
class Unsupported:
    """A falsy answer from `supports` that says why."""

    reason: str

    def __bool__(self) -> bool:
        return False


class Unavailable(BackendError):
    """Raised by a backend's `__init__` on a board that lacks its device."""


class DeviceLost(BackendError):
    """Raised by a program whose device has gone. Its actor restarts, and no item fails."""


@dataclass(frozen=True)
class ModelFile:
    """What `compile_model` gets: the model as it was loaded, and the backend's own file for it."""

    name: str
    format: str  # "tflite" or "onnx"
    sha256: str
    data: bytes = field(repr=False)
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    artifact: Path | None = None  # on this board, for as long as the program lives
    signature: str | None = None  # the entry point that was loaded, of a file that has several
    variables: tuple[Variable, ...] = ()  # they are the last of `inputs` and of `outputs`


class Backend:
    """One kind of device. It answers for single nodes, and compiles whole subgraphs.

    `__init__` runs on the board. It takes the backend's options as keywords, none required.
    """

    id: ClassVar[str] = "Unknown"
    api_version: ClassVar[tuple[int, int]] = API_VERSION
    device_type: ClassVar[str] = "accelerator"  # or "cpu", "gpu"
    # Whether `compile` takes dynamic graphs. If not, it is called again for each new input shape.
    dynamic_shapes: ClassVar[bool] = False
    # Whether it is only for nodes that no other backend on the same device takes.
    last_resort: ClassVar[bool] = False
    # Whether the board's cores must keep launching its kernels, so that a busy CPU slows it.
    host_driven: ClassVar[bool] = False
    # Whether what `compile_model` makes takes and gives the model's `variables` as tensors.
    takes_variables: ClassVar[bool] = False
    # How many calls of its programs may run at once.
    concurrency: int = 1
    # How many items of one batch it computes side by side. Batches are multiples of this.
    batch_width: int = 1
    # Bytes that its networks' weights may take, if the device has a limit below the board's.
    memory: int | None = None
    # 1 (an NPU) to 3 (a GPU). `preference="low_power"` picks the lowest. None goes by device type.
    power_class: int | None = None
    fp16: bool = False
    # How many such devices the board has. For each after the first, `__init__` is given `device`.
    device_count: int = 1
    # How far its outputs may be from a built-in backend's, when they are checked. None is strict.
    tolerance: float | None = None
    # On a cluster, a call that takes more seconds than this has hung.
    compile_timeout: float = 60.0
    run_timeout: float = 30.0  # also for `supports`, over a whole graph

    def supports(self, node: Node) -> bool | Unsupported:
        raise NotImplementedError

    def compile(self, graph: Graph) -> Program:
        raise NotImplementedError

    def compile_model(self, model: ModelFile) -> Program:
        """Compiles a whole model. A backend that has this needs no `supports` and no `compile`."""
        raise NotImplementedError

    def compile_part(self, graph: Graph, model: ModelFile) -> Program:
        """In place of `compile`, for another runtime, which needs the nodes as the file has them.

        With `compile_model` too, it is given the whole model if it comes first, or if some node
        has no other taker.
        """
        raise NotImplementedError

    def describe(self) -> str:
        """One line on the device, for `shoal backends`."""
        return ""

    def close(self) -> None:
        """Releases the device."""
