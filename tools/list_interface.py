"""Writes docs/interface.md: every public name, flag and exit status, as the code has it now.

    python tools/list_interface.py

A line that changes or goes breaks someone's program. Only additions are free.
"""

import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import click

import shoal
from shoal import cli, ops

PAGE = Path(__file__).parents[1] / "docs" / "interface.md"

# What each has in `__all__` is public.
MODULES = [
    "shoal",
    "shoal.backends",
    "shoal.testing",
    "shoal.jobs",
    "shoal.bench",
    "shoal.onnx_backend",
]
OTHER_NAMES = ["shoal.__version__", "shoal.demo.MODEL", "shoal.backends.peers.litert.LiteRt"]
ABSTRACT_OPERATORS = "Binary Clamped Numeric Op Pool Predicate Product Reduction Total Unary View"
# Members and arguments of public classes that only Shoal itself uses.
INTERNAL = {"BackendId.resolve", "Fit.crop_exact", "Fit.max_pixels", "LiteRt.format"}

# The dataclass whose fields a function takes as `**options`.
KEYWORDS = {
    "shoal.run_job": "shoal.jobs.options.JobOptions",
    "shoal.benchmark": "shoal.bench.options.BenchOptions",
}

# Users are given these, and do not make them. Only the members named here are public.
NETWORK = "model inputs outputs placement fallbacks plan run submit map stream stats observe close"
GIVEN = {
    "shoal.Buffer": "shape dtype read write",
    "shoal.CompiledNetwork": NETWORK,
    "shoal.Model": "name format inputs outputs operators metadata signatures signature sha256 "
    "is_stateful",
    "shoal.PreparedNetwork": f"{NETWORK} run_async",
    "shoal.Stream": "inputs outputs state run submit map close",
    "shoal.backends.ModelFile": "name format sha256 data inputs outputs artifact signature "
    "variables",
    "shoal.backends.host.advert.Advert": "board backend device_type threads memory power_class "
    "fp16 speed",
    "shoal.bench.Benchmark": "model sha256 scenario settings items_per_second items seconds spread "
    "windows latency_ms startup_seconds devices bottleneck peak_memory_bytes trials layers "
    "driver_peak_memory_bytes hardware boards versions date point warnings",
    "shoal.cluster.driver.device_spec.LiveDeviceSpec": "supported_backends dynamic_backends on "
    "clear_dynamic_backends",
    "shoal.cluster.protocol.state.Seat": "board backend state reason advert",
    "shoal.delegate.LeftOperator": "subgraph operator kind reason",
    "shoal.graph.ir.Graph": "inputs outputs nodes",
    "shoal.graph.ir.Node": "name op inputs outputs origins",
    "shoal.graph.ir.Op": "kind",
    "shoal.graph.ir.Tensor": "name shape dtype quantization value",
    "shoal.graph.model.Metadata": "mean std labels output_names",
    "shoal.graph.model.Signature": "inputs outputs",
    "shoal.graph.model.Variable": "input output initial source",
    "shoal.graph.ops.window.Window": "kernel strides dilations padding ceil_mode",
    "shoal.graph.quantization.Quantization": "scales zero_points axis scale zero_point",
    "shoal.jobs.Accuracy": "top_1 top_5 scored failed unmatched unused",
    "shoal.jobs.Frame": "size to_pixels",
    "shoal.jobs.Progress": "total finished failed ran seconds rate seconds_left",
    "shoal.jobs.Summary": "results total failed ran seconds errors stats accuracy notices",
    "shoal.api.requests.Request": "timing",
    "shoal.scheduler.plan.Fallback": "node operator refused_by reason",
    "shoal.scheduler.plan.Lane": "stages rate latency",
    "shoal.scheduler.plan.Plan": "lanes preference fallbacks unused rate",
    "shoal.scheduler.plan.Stage": "board backend nodes",
    "shoal.scheduler.stats.BackendStats": "board backend items batches queue transfer compute "
    "hooks",
    "shoal.scheduler.stats.Span": "board backend items queue compute hooks",
    "shoal.scheduler.stats.Stats": "items failed reissued items_by_backend items_by_board backends",
    "shoal.scheduler.stats.Timing": "queue transfer compute",
    "shoal.scheduler.stats.Trip": "items sent returned transfer spans",
    "shoal.api.capabilities.Capability": "advert operators",
    "shoal.api.capabilities.Support": "index operator supported backends reasons",
    "shoal.testing.Case": "name graph",
    "shoal.testing.Report": "passed failed declined",
}

TEXT = """\
# The public interface

<!-- Written by tools/list_interface.py. -->

Later releases add to this list, and keep what is on it working. Any other name in the package is
internal, even without an underscore. The other pages give the meanings, and define the rows,
JSON keys, backends' options and environment variables, which are kept too.

## Commands

```text
{commands}
```

The exit status is {statuses}.

## Names to import

```text
{names}
```

## Objects that Shoal hands out

Their constructors are internal, and so are their modules unless listed above.

```text
{given}
```

## Operators

These dataclasses of `shoal.ops` are what a [plug-in](plugins.md) meets as `node.op`.
`help(shoal.ops.Conv)` gives an operator's inputs, layouts and meaning.

```text
{operators}
```
"""


def page() -> str:
    exported = [f"{module}.{name}" for module in MODULES for name in resolve_name(module).__all__]
    return TEXT.format(
        commands=block(commands(cli.shoal, "shoal")),
        statuses=", ".join(f"{s.value} {s.name.lower().replace('_', ' ')}" for s in cli.Status),
        names=block(line for name in exported + OTHER_NAMES for line in definition(name)),
        given=block(line for name in sorted(GIVEN, key=short) for line in given(name)),
        operators=block(operators()),
    )


def block(lines: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 8, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, lines))


def commands(command: click.Command, path: str) -> Iterator[str]:
    yield " ".join([path, *map(usage, command.params)])
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def usage(parameter: click.Parameter) -> str:
    if isinstance(parameter, click.Argument):
        return parameter.human_readable_name
    text = "|".join(parameter.opts + parameter.secondary_opts)
    if isinstance(parameter.type, click.Choice):
        text += "=" + "|".join(parameter.type.choices)
    elif not parameter.is_flag:
        text += "=" + (parameter.metavar or parameter.type.name.upper())
    return (text if parameter.required else f"[{text}]") + "..." * parameter.multiple


def definition(name: str) -> Iterator[str]:
    value = resolve_name(name)
    if name.count(".") > 1 and short(name) in shoal.__all__:
        yield f"{name}, the same as shoal.{short(name)}"
    elif name in GIVEN or not (inspect.isclass(value) or inspect.isroutine(value)):
        yield name
    elif inspect.isroutine(value):
        yield name + signature(value)
        if name in KEYWORDS:
            yield "    options: " + signature(resolve_name(KEYWORDS[name]))[1:-1]
    elif issubclass(value, Enum):
        yield f"{name}: " + ", ".join(f"{member.name}={member.value}" for member in value)
    else:
        yield name + constructor(value) + ancestry(value)
        yield from members(value, own_names(value))


def given(name: str) -> Iterator[str]:
    kind = resolve_name(name)
    yield short(name) + ancestry(kind)
    yield from members(kind, GIVEN[name].split())


def operators() -> Iterator[str]:
    """Those with the same attributes share a line."""
    alike = defaultdict(list)
    for name, kind in sorted(vars(ops).items()):
        if inspect.isclass(kind) and name not in ABSTRACT_OPERATORS.split():
            alike[signature(kind)].append(name)
    yield from (" | ".join(names) + attributes for attributes, names in alike.items())


def short(name: str) -> str:
    return name.rpartition(".")[2]


def constructor(kind: type) -> str:
    makers = (inspect.isfunction(kind.__init__), inspect.isfunction(kind.__new__))
    return signature(kind) if any(makers) else ""


def ancestry(kind: type) -> str:
    (base, *_) = kind.__bases__
    matters = base.__name__ in ("Backend", "Future", "str") or issubclass(base, Exception)
    return f", a kind of {base.__name__}" if matters else ""


def own_names(kind: type) -> list[str]:
    """What a class adds to its bases, besides its constructor's fields."""
    fields = inspect.signature(kind).parameters if constructor(kind) else ()
    inherited = dir(kind.__bases__[0])
    return [n for n in vars(kind) if is_public(kind, n) and n not in (*fields, *inherited)]


def is_public(owner: Any, name: str) -> bool:
    return name != "self" and name[0] != "_" and f"{owner.__name__}.{name}" not in INTERNAL


def members(kind: type, names: list[str]) -> Iterator[str]:
    methods = [name for name in names if inspect.isfunction(getattr(kind, name, None))]
    if attributes := [attribute(kind, name) for name in names if name not in methods]:
        yield "    " + ", ".join(attributes)
    for name in methods:
        method = getattr(kind, name)
        yield "    " + "async " * inspect.iscoroutinefunction(method) + name + signature(method)


def attribute(kind: type, name: str) -> str:
    is_declared = any(name in inspect.get_annotations(base) for base in kind.__mro__)
    if not (is_declared or hasattr(kind, name) or name in kind.__init__.__code__.co_names):
        raise AttributeError(f"{kind.__name__} has lost its public member {name}")
    return name


def signature(function: Any) -> str:
    """Without annotations, whose text differs between Pythons."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if is_public(function, parameter.name)
    ]
    return str(inspect.Signature(parameters))


if __name__ == "__main__":
    PAGE.write_text(page())
