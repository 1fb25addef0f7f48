"""A plan as a Graphviz picture: a box for each subgraph, coloured by its backend."""

import html
import shutil
import subprocess
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path

from shoal.bench.plot import SUFFIXES
from shoal.diagnosis.outline import LaneOutline, Outline, Port, SubgraphOutline
from shoal.graph.errors import InputError, ShoalError
from shoal.wording import count, listing, number, printable, shortened, size, tallied

SOURCES = (".dot", ".gv")
BUILT_IN_COLOURS = {"CpuAcc": "#0072b2", "GpuAcc": "#007d5c", "CpuRef": "#c25400"}
OTHER_COLOURS = ("#8e44ad", "#b03060", "#7a6a00", "#37474f")
GREY = "#555555"
MOST_LINES = 6  # of one kind in a box
LINE_LENGTH, NAME_LENGTH = 34, 26
MOST_ACROSS = 4  # subgraphs: a longer lane runs down the page


def check_picture(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in SOURCES + SUFFIXES:
        raise InputError(f"a picture is one of {', '.join(SUFFIXES + SOURCES)}, not {path.name}")
    if suffix in SUFFIXES and not shutil.which("dot"):
        raise InputError(f"a {suffix} picture needs Graphviz: install it, or ask for a .dot file")


def draw(outline: Outline, path: Path) -> None:
    data, suffix = "\n".join(_source(outline)).encode(), path.suffix.lower()
    if suffix not in SOURCES:
        drawn = subprocess.run(["dot", f"-T{suffix[1:]}"], input=data, capture_output=True)
        if drawn.returncode:
            raise ShoalError(f"Graphviz failed: {drawn.stderr.decode(errors='replace')}")
        data = drawn.stdout
    path.write_bytes(data)


def _source(outline: Outline) -> Iterator[str]:
    others, colours = cycle(OTHER_COLOURS), dict(BUILT_IN_COLOURS)
    for part in (part for lane in outline.lanes for part in lane.subgraphs):
        colours[part.backend] = colours.get(part.backend) or next(others)
    is_long = any(len(lane.subgraphs) > MOST_ACROSS for lane in outline.lanes)
    title = outline.model
    if outline.items_per_second:
        title += f": {number(outline.items_per_second)} items/s predicted"
    yield "digraph plan {"
    yield f"graph [rankdir={'TB' if is_long else 'LR'} fontname=Helvetica pad=0.2 ranksep=0.25]"
    yield f"graph [label=<<b>{_text(title)}</b>> labelloc=t labeljust=l fontsize=13]"
    yield "node [shape=plain fontname=Helvetica fontsize=11]"
    yield f'edge [fontname=Helvetica fontsize=10 color="{GREY}" arrowsize=0.7]'
    yield f"inputs [label={_ports('in', outline.inputs)}]"
    yield f"outputs [label={_ports('out', outline.outputs)}]"
    groups = _grouped(outline.lanes)
    for at, alike in enumerate(groups):
        lane, rate = alike[0], sum(lane.items_per_second for lane in alike)
        boards = list(dict.fromkeys(part.board for lane in alike for part in lane.subgraphs))
        caption = count(len(alike), "lane") + (
            f", {number(rate)} items/s" if len(groups) > 1 else ""
        )
        caption += f", on {listing(boards)}" if len(_boards(outline.lanes)) > 1 else ""
        yield f"subgraph cluster_{at} {{"
        yield f'graph [label=<{_text(caption)}> fontsize=10 style=rounded color="#cccccc"]'
        for place, part in enumerate(lane.subgraphs, 1):
            board = f" on {part.board}" if len(_boards([lane])) > 1 else ""
            box = _box(part.backend + board, colours[part.backend], _contents(part, outline))
            yield f"s{at}_{place} [label={box}]"
        yield "}"
        for cut in lane.cuts:
            source = f"s{at}_{cut.source}" if cut.source else "inputs"
            target = f"s{at}_{cut.target}" if cut.target else "outputs"
            yield f'{source} -> {target} [label=" {size(cut.bytes)} "]'
    yield "}\n"


def _boards(lanes: Iterable[LaneOutline]) -> set[str]:
    return {part.board for lane in lanes for part in lane.subgraphs}


def _grouped(lanes: Iterable[LaneOutline]) -> list[list[LaneOutline]]:
    """Boards that each do the same are drawn once."""
    groups: dict[object, list[LaneOutline]] = {}
    for at, lane in enumerate(lanes):
        work = tuple((part.backend, part.nodes) for part in lane.subgraphs)
        groups.setdefault(work if len(_boards([lane])) == 1 else at, []).append(lane)
    return list(groups.values())


def _contents(part: SubgraphOutline, outline: Outline) -> list[str]:
    facts = [f"{number(part.ms)} ms"] * bool(part.ms) + [f"{size(part.weight_bytes)} of weights"]
    reasons = dict.fromkeys(
        f"not {refusal.refused_by}: {refusal.reason}"
        for refusal in outline.fallbacks
        if not set(refusal.nodes).isdisjoint(part.nodes)
    )
    sections = [_lines(tallied(part.operators)), _lines([", ".join(facts)], GREY)]
    return sections + ([f"<i>{_lines(list(reasons), GREY)}</i>"] if reasons else [])


def _ports(title: str, ports: Sequence[Port]) -> str:
    sections = [
        _lines([shortened(port.name, NAME_LENGTH)])
        + _lines([f"{port.dtype} {list(port.shape)}"], GREY)
        for port in ports[:MOST_LINES]
    ]
    rest = [_lines([f"and {len(ports) - MOST_LINES} more"])] * (len(ports) > MOST_LINES)
    return _box(title, "#757575", sections + rest)


def _box(title: str, colour: str, sections: Iterable[str]) -> str:
    heading = f'<td bgcolor="{colour}"><font color="white"><b>{_text(title)}</b></font></td>'
    cells = [heading, *(f'<td align="left">{section}</td>' for section in sections)]
    rows = "".join(f"<tr>{cell}</tr>" for cell in cells)
    style = f'color="{colour}" bgcolor="{colour}14" cellborder="0" cellspacing="0" cellpadding="4"'
    return f"<<table {style}>{rows}</table>>"


def _lines(lines: Sequence[str], colour: str = "black") -> str:
    if len(lines) > MOST_LINES:
        lines = [*lines[: MOST_LINES - 1], f"and {len(lines) - MOST_LINES + 1} more kinds"]
    pieces = [
        piece
        for line in lines
        for piece in textwrap.wrap(printable(line), LINE_LENGTH, max_lines=4) or [" "]
    ]
    broken = "".join(f'{_text(piece)}<br align="left"/>' for piece in pieces)
    return f'<font color="{colour}">{broken or " "}</font>'


def _text(text: str) -> str:
    r"""Graphviz reads markup in a label, and also escapes such as `\N`."""
    return html.escape(printable(text)).replace("\\", "\\\\")
