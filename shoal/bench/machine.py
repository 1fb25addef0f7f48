"""The hardware and software that a figure was measured on."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from shoal.backends.host.resources import machine_memory, usable_cores

PACKAGES = (
    "shoal",
    "numpy",
    "llvmlite",
    "ray",
    "pyopencl",
    "onnx",
    "ai-edge-litert",
    "onnxruntime",
)
ROOT = Path("/")


@dataclass(frozen=True)
class Machine:
    cpu: str
    architecture: str
    cores: int
    memory_bytes: int
    system: str


def this_machine() -> Machine:
    system = f"{platform.system()} {platform.release()}"
    return Machine(_cpu(), platform.machine(), usable_cores(), machine_memory(), system)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    return found | {name: version for name in PACKAGES if (version := installed(name))}


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def peak_memory() -> int:
    """This process's, in bytes. Unlike `getrusage`, it inherits nothing from the parent."""
    return kilobytes("proc/self/status", "VmHWM") * 1024


def reset_peak_memory() -> None:
    with suppress(OSError):  # then the peak stays the process's own
        (ROOT / "proc/self/clear_refs").write_text("5")


def kilobytes(file: str, field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+)", system_file(file), re.MULTILINE)
    return int(found[1]) if found else 0


def system_paths(pattern: str) -> list[Path]:
    return sorted(ROOT.glob(pattern))


def system_file(path: str | Path) -> str:
    """Empty where this kernel has no such file."""
    try:
        return (ROOT / path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def system_number(path: str | Path, base: int = 10) -> int:
    """0 where the file is missing, or holds a word such as `<unknown>`."""
    try:
        return int(system_file(path), base)
    except ValueError:
        return 0


def _cpu() -> str:
    """An Arm kernel names the board, but not its processor."""
    named = re.search(r"^model name\s*:\s*(.+)", system_file("proc/cpuinfo"), re.MULTILINE)
    return system_file("proc/device-tree/model") or (named[1] if named else platform.machine())
