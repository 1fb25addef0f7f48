"""The jobs of jobs.py as one would write them with LiteRT, and no Shoal.

python benchmarks/jobs_peers.py pool|ray-data|loop MODEL INPUT RESULTS.jsonl
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import simplejpeg
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

CORES = len(os.sched_getaffinity(0))


class Classifier:
    """One thread of XNNPACK. libjpeg-turbo decodes at the least size that leaves 256 pixels."""

    def __init__(self, model: str, folder: str) -> None:
        self.folder = folder
        self.interpreter = Interpreter(model, num_threads=1)
        self.interpreter.allocate_tensors()
        (self.input,) = self.interpreter.get_input_details()
        (self.output,) = self.interpreter.get_output_details()

    def row(self, path: str, data: bytes) -> str:
        pixels = simplejpeg.decode_jpeg(data, min_height=256, min_width=256)
        height, width, _ = pixels.shape
        side = round(min(height, width) * 224 / 256)
        left, top = (width - side) // 2, (height - side) // 2
        pixels = pixels[top : top + side, left : left + side]
        if side != 224:
            pixels = np.asarray(Image.fromarray(pixels).resize((224, 224), Image.BILINEAR))
        self.interpreter.set_tensor(self.input["index"], pixels[None])
        self.interpreter.invoke()
        scores = self.interpreter.get_tensor(self.output["index"])[0] / 256
        best = np.argsort(-scores, kind="stable")[:5].tolist()
        top_5 = [{"index": index, "score": scores[index]} for index in best]
        return json.dumps({"id": os.path.relpath(path, self.folder), "top": top_5})

    def __call__(self, batch: dict) -> dict:
        return {"row": list(map(self.row, batch["path"], batch["bytes"]))}


@cache
def this_workers_classifier(model: str, folder: str) -> Classifier:
    return Classifier(model, folder)


def classify(model: str, folder: str, path: Path) -> str:
    return this_workers_classifier(model, folder).row(str(path), path.read_bytes())


def pool(model: str, folder: str) -> Iterator[str]:
    paths = sorted(Path(folder).rglob("*.jpg"))
    with multiprocessing.Pool(CORES) as workers:
        yield from workers.imap(partial(classify, model, folder), paths, chunksize=8)


def ray_data(model: str, folder: str) -> Iterator[str]:
    # Left to itself, Ray probes cloud metadata and other outside addresses.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray._private.node

    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray.init("local", include_dashboard=False, num_cpus=CORES)
    # Photos travel encoded, and the actors ask for half a core, so that every core has one and
    # reading can still be scheduled.
    rows = ray.data.read_binary_files(folder, include_paths=True).map_batches(
        Classifier,
        fn_constructor_args=(model, folder),
        compute=ray.data.ActorPoolStrategy(size=CORES),
        num_cpus=0.5,
        batch_size=32,
    )
    for batch in rows.iter_batches(batch_size=None):
        yield from batch["row"]


def loop(model: str, rows: str) -> Iterator[str]:
    """One thread over the rows of a .npy file."""
    interpreter = Interpreter(model, num_threads=1)
    interpreter.allocate_tensors()
    (given,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = output["quantization"]
    for number, row in enumerate(np.load(rows)):
        interpreter.set_tensor(given["index"], row[None])
        interpreter.invoke()
        scores = (interpreter.get_tensor(output["index"])[0].astype(np.float32) - zero) * scale
        best, values = np.argsort(-scores, kind="stable")[:5].tolist(), scores.tolist()
        top_5 = [{"index": index, "label": None, "score": values[index]} for index in best]
        yield json.dumps({"id": number, "top": top_5})


if __name__ == "__main__":
    peer, model, folder, results = sys.argv[1:]
    with Path(results).open("w", buffering=-1 if peer == "loop" else 1) as file:
        for row in {"pool": pool, "ray-data": ray_data, "loop": loop}[peer](model, folder):
            print(row, file=file)
