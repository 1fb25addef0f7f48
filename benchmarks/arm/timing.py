"""The cycles that a core takes for a run of instructions, if no load misses and no branch is
mispredicted. The cores that run out of order are llvm-mca's; the others are modelled here.
"""

import re
import subprocess
from collections.abc import Sequence
from functools import cache
from math import ceil, floor
from typing import NamedTuple

Listing = Sequence[str]


class Board(NamedTuple):
    """A kind of core, with the caches that its usual board gives it."""

    part: int
    features: str  # as /proc/cpuinfo lists them
    qemu_cpu: str
    mca_cpu: str | None
    caches: tuple[int, int]  # KiB in the first and the last


_V8_0 = "fp asimd crc32 cpuid"
_V8_2 = f"{_V8_0} atomics fphp asimdhp asimdrdm asimddp"
# qemu 7.2 has no A55, and the A76 has the same instructions. llvm-mca times the A76 as an A57, but
# has a fine model of its twin, the N1. Its A53 and A55 get 128-bit loads and `fmla` wrong by twice.
BOARDS = {
    "A53": Board(0xD03, _V8_0, "cortex-a53", None, (32, 512)),
    "A55": Board(0xD05, _V8_2, "cortex-a76", None, (32, 512)),
    "A72": Board(0xD08, _V8_0, "cortex-a72", "cortex-a72", (32, 1024)),
    "A76": Board(0xD0B, _V8_2, "cortex-a76", "neoverse-n1", (64, 2048)),
}


def llvm(tool: str, *options: str, text: str | None = None) -> str:
    command = [f"llvm-{tool}-22", *options]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def disassemble(words: Sequence[int]) -> list[str]:
    text = "\n".join(" ".join(map(hex, word.to_bytes(4, "little"))) for word in words)
    listing = llvm("mc", "--disassemble", "-triple=aarch64", "-mattr=+all", text=text)
    return [" ".join(line.split()) for line in re.findall(r"(?m)^\t([^./][^/\n]*)", listing)]


def cycles(listings: Sequence[Listing], core: str) -> list[int]:
    if cpu := BOARDS[core].mca_cpu:
        return _out_of_order(listings, cpu)
    return [_in_order(listing, core) for listing in listings]


def _out_of_order(listings: Sequence[Listing], cpu: str) -> list[int]:
    text = "".join("\n".join(["# LLVM-MCA-BEGIN", *one, "# LLVM-MCA-END\n"]) for one in listings)
    # It would charge 100 cycles for a call, and does not know the system instructions.
    text = re.sub(r"(?m)^(blr?|svc|mrs|msr|[di]c|isb|d[ms]b|bti|pac\w+|aut\w+)\b.*", "nop", text)
    options = "-all-views=false", "-summary-view", "-skip-unsupported-instructions=any"
    report = llvm("mca", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=1", *options, text=text)
    return [int(count) for count in re.findall(r"Total Cycles: +(\d+)", report)]


class _Timing(NamedTuple):
    writes: Sequence[str]
    reads: Sequence[str]
    latency: int
    vector: float = 0  # cycles of the vector unit, which has two halves of 64 bits
    memory: int = 0  # cycles of the load and store unit


def _in_order(listing: Listing, core: str) -> int:
    """Up to two instructions start in a cycle, once their operands and units are free."""
    now, started, vector_free, memory_free = 0, 0, 0.0, 0
    ready: dict[str, int] = {}
    for instruction in listing:
        writes, reads, latency, vector, memory = _timing(instruction, core)
        start = max([now + (started == 2), *(ready.get(register, 0) for register in reads)])
        if memory:
            start = max(start, memory_free)
        if vector:
            start = max(start, floor(vector_free) if vector < 1 else ceil(vector_free))
            vector_free = max(vector_free, start) + vector
        if memory:
            memory_free = start + memory
        now, started = start, started + 1 if start == now else 1
        for register in writes:
            ready[register] = start + latency
    return now + 1


@cache
def _timing(instruction: str, core: str) -> _Timing:
    name, registers = instruction.split()[0], _registers(instruction)
    is_wide = bool(re.search(r"\.(16b|8h|4s|2d)|\bq\d", instruction))
    if name.startswith(("ld", "st", "pr")):
        return _memory_timing(instruction, is_wide, core)
    if all(register[0] == "x" for register in registers):
        results = 0 if re.match(r"cm[pn]|ccm|tst|[ct]bn?z|br|blr|ret", name) else 1
        latency = 3 if re.search("mul|madd|msub", name) else 1
        return _Timing(registers[:results], registers[results:], latency)
    if re.match(r"mov v\d+\.d\[\d\], x", instruction):
        # It pairs with a 64-bit load on the A53, and with anything on the A55.
        return _Timing(registers[:1], registers, 2, 0.5 if core == "A53" else 0)
    reads = registers if re.match("fml[as]", name) else registers[1:]
    if name in ("fdiv", "fsqrt"):
        return _Timing(registers[:1], reads, 13, 10)
    if name in ("tbl", "tbx"):  # a cycle for each register of the table
        passes = len(registers) - 2 + (name == "tbx")
        return _Timing(registers[:1], reads, 1 + passes, passes * (1 if is_wide else 0.5))
    is_slow = re.match(r"f(?!mov)|.cvtf|.*(mul|ml[as]|dot|qxt)", name)
    latency = 4 if is_slow else 3 if name[0] in "su" else 2
    return _Timing(registers[:1], reads, latency, 1 if is_wide else 0.5)


def _memory_timing(instruction: str, is_wide: bool, core: str) -> _Timing:
    """Loads move 64 bits a cycle. One that takes longer keeps the vector unit waiting."""
    name, registers = instruction.split()[0], _registers(instruction)
    moved = _registers(instruction.split(", [")[0])
    is_element = re.search(r" [wshb]\d|}\[|\dr ", instruction)
    nbytes = len(moved) * (4 if is_element else 16 if is_wide else 8)
    busy = max(nbytes // (16 if core == "A55" and name[0] == "s" else 8), 1)
    is_vector = any(register[0] == "v" for register in moved)
    vector = is_vector * (busy if busy > 1 else 0.5 if core == "A53" else 0)
    results = len(moved) if name[0] == "l" else 0
    return _Timing(registers[:results], registers[results:], 1 + busy + is_vector, vector, busy)


def _registers(text: str) -> list[str]:
    found = re.findall(r"\b([vqdshbxw])(\d+)\b", text)
    return [("x" if kind in "xw" else "v") + number for kind, number in found]
