"""GpuAcc against PyTorch with CUDA graphs, on the same networks and the same NVIDIA GPU.

    python benchmarks/gpu_torch.py [NETWORK ...] [--batch N] [--tuning LEVEL]

It needs torch and torchvision. The networks are torchvision's, with seeded random weights. GpuAcc
gets their ONNX export, which takes pixels as bytes and normalises them; PyTorch is spared that.
The contenders take turns, and each call is waited for.
"""

import argparse
import copy
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import shoal
from shoal.backends.gpu_acc import GpuAcc
from shoal.graph.ir import Array

NETWORKS = ["mobilenet_v2", "resnet50", "efficientnet_b0", "convnext_tiny", "vit_b_16"]
SIDE, ROUNDS, CALLS = 224, 5, 10
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
TOLERANCES = {"float32": 1e-3, "fp16": 1e-1}  # only to catch wrong results: errors are printed

Call = Callable[[], object]
Round = Callable[[], float]
"""Makes some calls, and returns the seconds for each."""


class Normalize(torch.nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, std = (torch.tensor(values, device=pixels.device) for values in (MEAN, STD))
        return ((pixels.float() - mean) / std).permute(0, 3, 1, 2)


def network(name: str) -> torch.nn.Module:
    """Its values neither vanish nor blow up, and each layer counts in the result."""
    torch.manual_seed(0)
    module = torchvision.models.get_model(name).requires_grad_(False).eval()
    for label, parameter in module.named_parameters():
        if parameter.ndim > 1 and not parameter.any():
            parameter.normal_(std=0.02)
        elif label.endswith("layer_scale"):
            parameter.fill_(0.1)
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for layer in norms:
        layer.train().momentum = 1.0
    if norms:
        module(Normalize()(torch.from_numpy(photos(8))))
    return module.eval()


def photos(count: int) -> Array:
    return np.random.default_rng(count).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)


def compiled(path: Path, precision: str, tuning: str) -> shoal.CompiledNetwork:
    return shoal.compile(path, [GpuAcc(fp16=precision == "fp16", tuning=tuning)])


def export(name: str, precision: str, path: Path) -> None:
    """In a process of its own. It also leaves the untuned program in the cache."""
    torch.set_num_threads(1)
    whole = torch.nn.Sequential(Normalize(), network(name)).eval()
    torch.backends.mha.set_fastpath_enabled(False)  # which has no ONNX form
    torch.onnx.export(whole, (torch.from_numpy(photos(1)),), path, dynamo=False)
    compiled(path, precision, "none")


def one_by_one(call: Call) -> Round:
    def seconds() -> float:
        start = perf_counter()
        call()
        return perf_counter() - start

    return lambda: statistics.median(seconds() for _ in range(CALLS))


def overlapped(call: Call) -> Round:
    """From as many threads as a `Runtime` gives the backend."""
    callers, count = ThreadPoolExecutor(GpuAcc.concurrency), 2 * CALLS

    def seconds() -> float:
        start = perf_counter()
        list(callers.map(lambda _: call(), range(count)))
        return (perf_counter() - start) / count

    return seconds


def forward(module: torch.nn.Module, x: torch.Tensor, precision: str) -> torch.Tensor:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "TF32"
    with torch.inference_mode():
        return module(x)


def graphed(module: torch.nn.Module, x: torch.Tensor, precision: str, layout: object) -> Round:
    form = {"dtype": torch.half if precision == "fp16" else torch.float, "memory_format": layout}
    module, x, graph = copy.deepcopy(module).to(**form), x.to(**form), torch.cuda.CUDAGraph()
    for _ in range(3):  # cuDNN picks its fastest kernels
        forward(module, x, precision)
    with torch.cuda.graph(graph):
        forward(module, x, precision)
    # The graph does not keep its tensors alive.
    return one_by_one(lambda: (graph.replay(), torch.cuda.synchronize(), module, x))


def peers(name: str, pixels: Array) -> tuple[dict[str, list[Round]], Array]:
    """Each in both memory layouts, of which the faster counts. Also the results in float32."""
    module, x = network(name).cuda(), Normalize()(torch.from_numpy(pixels).cuda())
    layouts = (torch.contiguous_format, torch.channels_last)
    rounds = {p: [graphed(module, x, p, at) for at in layouts] for p in ("float32", "TF32", "fp16")}
    has_norms = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in module.modules())
    for p in list(rounds):
        folded = [graphed(fuse(module), x, p, at) for at in layouts] if has_norms else rounds[p]
        rounds[f"{p}, folded"] = folded
    wanted = forward(module, x, "float32").cpu().numpy()
    return {f"PyTorch {label}": each for label, each in rounds.items()}, wanted


def ours(net: shoal.CompiledNetwork, pixels: Array) -> tuple[dict[str, Round], Array]:
    (executable,), items = net.executables, [[photo[None].copy()] for photo in pixels]
    workspace = executable.program.workspace(len(items))
    workspace.start(items)
    results = np.concatenate([outputs[0] for outputs in workspace.collect()])
    rounds = {
        "": one_by_one(lambda: (workspace.compute(len(items)), workspace.queue.finish())),
        ", host to host": overlapped(lambda: executable.program.batch(items)),
        ", host to host, one caller": one_by_one(lambda: executable.program.batch(items)),
    }
    return rounds, results


def rates(contenders: dict[str, list[Round]], batch: int) -> dict[str, float]:
    samples: dict[Round, list[float]] = {r: [] for rounds in contenders.values() for r in rounds}
    for _ in range(ROUNDS):
        for run, seconds in samples.items():
            seconds.append(run())
    return {
        label: batch / min(statistics.median(samples[run]) for run in rounds)
        for label, rounds in contenders.items()
    }


def ratios(rate: dict[str, float]) -> dict[str, float]:
    pairs = [
        (f"GpuAcc {precision}", f"PyTorch {peer}{folded}")
        for precision, peer in (("float32", "float32"), ("fp16", "TF32"), ("fp16", "fp16"))
        for folded in ("", ", folded")
    ]
    pairs += [(label, label.split(",")[0]) for label in rate if "host" in label]
    return {f"{above} / {below}": rate[above] / rate[below] for above, below in pairs}


def print_table(title: str, columns: dict[str, dict[str, float]], style: str) -> None:
    print(f"\n| {title} | {' | '.join(columns)} | geometric mean |")
    print("|---" + "|--:" * (len(columns) + 1) + "|")
    for label in next(iter(columns.values())):
        row = [column[label] for column in columns.values()]
        cells = (format(value, style) for value in (*row, statistics.geometric_mean(row)))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def compare(names: list[str], batch: int, tuning: str, folder: Path) -> None:
    paths = {(name, p): folder / f"{name}.{p}.onnx" for name in names for p in TOLERANCES}
    pixels = photos(batch)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        exports = [pool.submit(export, *key, path) for key, path in paths.items()]
        theirs = {name: peers(name, pixels) for name in names}
        for done in exports:
            done.result()
    measured, errors = {}, {name: {} for name in names}
    for name in names:
        contenders, wanted = theirs.pop(name)
        for precision, tolerance in TOLERANCES.items():
            rounds, results = ours(compiled(paths[name, precision], precision, tuning), pixels)
            contenders |= {f"GpuAcc {precision}{how}": [run] for how, run in rounds.items()}
            error = float(np.linalg.norm(results - wanted) / np.linalg.norm(wanted))
            if not error < tolerance:
                raise SystemExit(f"GpuAcc in {precision} is off by {error:.1e} on {name}")
            errors[name][f"GpuAcc {precision}"] = error
        measured[name] = rates(contenders, batch)
    print_table("images/s", measured, ",.0f")
    print_table("ratio", {name: ratios(rate) for name, rate in measured.items()}, ".2f")
    print_table("error against PyTorch float32", errors, ".1e")


def main() -> None:
    parser = argparse.ArgumentParser(description="Times GpuAcc against PyTorch.")
    parser.add_argument("networks", nargs="*", default=NETWORKS, help="torchvision's names")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--tuning", default="none", help="GpuAcc's tuning level")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(f"{GpuAcc().describe()}; PyTorch {torch.__version__}; batch {options.batch}")
    print('"Folded" has its batch norms folded into the convolutions, as GpuAcc does.')
    with tempfile.TemporaryDirectory() as folder:
        compare(options.networks, options.batch, options.tuning, Path(folder))


if __name__ == "__main__":
    main()
