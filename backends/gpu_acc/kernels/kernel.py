"""A kernel is a template, the macros that fit it to a layer, and a schedule."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from shoal.backends.gpu_acc.storage import BatchTensor, Memory
from shoal.backends.gpu_acc.target import GpuTarget

Macros = Mapping[str, object]


class Schedule(NamedTuple):
    """One way to divide a layer among work items."""

    templates: tuple[str, ...]
    macros: Macros
    group: int  # work items in each work-group
    groups: Callable[[int], int]  # for a batch of this many items

    @property
    def label(self) -> str:
        return " ".join([self.templates[-1], *(f"{k}={v}" for k, v in self.macros.items())])


@dataclass(frozen=True, eq=False)
class ClKernel:
    """It takes the number of items, then a pointer to each of `memories`."""

    nodes: tuple[str, ...]  # the names of the nodes that it computes, for profiles
    parameters: str
    memories: tuple[Memory, ...]
    output: BatchTensor
    macros: Macros
    schedules: Callable[[int], Sequence[Schedule]]  # for a batch size, the likely best first
    work: int  # for each item, roughly, in multiply-adds
    device_macros: Macros  # those that follow from `macros` and the device

    @cached_property
    def key(self) -> str:
        """Equal for layers that differ in nothing but their data. Tuning files store it."""
        return digest(self.parameters + _definitions(self.macros))


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: ClKernel
    schedule: Schedule

    @cached_property
    def name(self) -> str:
        """Of the function, which equal layers share."""
        return f"{self.schedule.templates[-1]}_{digest(self.kernel.key + self.schedule.label)}"

    def ranges(self, items: int, target: GpuTarget) -> list[tuple[int, int]]:
        """The first work item and the number of them, for each part that is enqueued."""
        groups, group = self.schedule.groups(items), self.schedule.group
        step = ceil_div(groups, ceil_div(items * self.kernel.work, target.max_launch_work))
        return [(at * group, min(step, groups - at) * group) for at in range(0, groups, step)]

    @property
    def source(self) -> str:
        size = f"__attribute__((reqd_work_group_size({self.schedule.group}, 1, 1)))"
        macros = {
            "KERNEL": f"kernel {size} void {self.name}({self.kernel.parameters})",
            "GROUP": self.schedule.group,
            **self.kernel.macros,
            **self.kernel.device_macros,
            **self.schedule.macros,
        }
        text = _definitions(macros) + "".join(map(_template, self.schedule.templates))
        defined = dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE))
        return text + "".join(f"#undef {name}\n" for name in defined)


def program_source(launches: Sequence[Launch], target: GpuTarget) -> str:
    distinct = {launch.name: launch for launch in launches}
    prelude = f"#define DOT_{target.dot.upper()}\n{_template('prelude')}"
    prelude += _template("ptx") if target.mma else ""
    return "\n".join([prelude, *(launch.source for launch in distinct.values())])


def flat(templates: tuple[str, ...], count: int, target: GpuTarget, **macros: int) -> Schedule:
    """`count` work items for each item of the batch, with no synchronisation between them."""
    group = target.group
    return Schedule(templates, macros, group, lambda items: ceil_div(items * count, group))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _definitions(macros: Macros) -> str:
    lines = (f"#define {name} {text}".replace("\n", " \\\n    ") for name, text in macros.items())
    return "".join(f"{line}\n" for line in lines)


@cache
def _template(name: str) -> str:
    return Path(__file__).with_name(f"{name}.cl").read_text()
