"""The jobs of media.py as one would write them with PyAV, OpenCV and LiteRT, and no Shoal.

python benchmarks/media_peers.py ray-data|daft sound|video MODEL FOLDER RESULTS.jsonl

A worker decodes a whole file and runs the model on it, so no samples or frames pass between
processes. That is these engines' best case, as long as every core has a file.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# Left to themselves, Ray and Daft contact outside addresses.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["DO_NOT_TRACK"] = "1"

import av
import numpy as np
from ai_edge_litert.interpreter import Interpreter

CORES = len(os.sched_getaffinity(0))
RATE = 16_000
MIN_SCORE, IOU = 0.25, 0.7


class Network:
    """One thread of XNNPACK."""

    def __init__(self, model: str) -> None:
        self.interpreter = Interpreter(model, num_threads=1)
        self.interpreter.allocate_tensors()
        (self.input,) = self.interpreter.get_input_details()
        (self.output,) = self.interpreter.get_output_details()

    def __call__(self, values: np.ndarray) -> np.ndarray:
        self.interpreter.set_tensor(self.input["index"], values)
        self.interpreter.invoke()
        return self.interpreter.get_tensor(self.output["index"])[0]


def windows(path: str, size: int) -> Iterator[np.ndarray]:
    resampler = av.AudioResampler("fltp", "stereo", RATE, frame_size=size)
    with av.open(path) as file:
        for frame in file.decode(audio=0):
            yield from (made.to_ndarray().mean(axis=0) for made in resampler.resample(frame))
    for made in resampler.resample(None):
        yield np.pad(made.to_ndarray().mean(axis=0), (0, size - made.samples))


def sound_rows(network: Network, path: str) -> Iterator[dict]:
    (size,) = network.input["shape"].tolist()
    for number, window in enumerate(windows(path, size)):
        scores = network(window)
        best = np.argsort(-scores, kind="stable")[:3].tolist()
        top = [{"index": index, "score": float(scores[index])} for index in best]
        yield {"start": number * size / RATE, "end": (number + 1) * size / RATE, "top": top}


def video_rows(network: Network, path: str) -> Iterator[dict]:
    import cv2

    cv2.setNumThreads(1)
    side = int(network.input["shape"][2])
    canvas = np.full((1, side, side, 3), 114 / 255, np.float32)
    with av.open(path) as file:
        file.streams.video[0].thread_count = 1
        for number, frame in enumerate(file.decode(video=0)):
            scale = side / frame.width  # it is wider than high
            height = round(frame.height * scale)
            top = (side - height) // 2
            small = cv2.resize(frame.to_ndarray(format="rgb24", threads=1), (side, height))
            np.divide(small, np.float32(255), canvas[0, top : top + height])
            cells = network(canvas)
            cells = cells[:, cells[4:].max(axis=0) >= MIN_SCORE].T
            scores, classes = cells[:, 4:].max(axis=1), cells[:, 4:].argmax(axis=1)
            sizes = cells[:, 2:4] * side / scale
            corners = (cells[:, :2] * side - (0, top)) / scale - sizes / 2
            kept = cv2.dnn.NMSBoxesBatched(np.hstack([corners, sizes]), scores, classes, 0, IOU)
            edges = np.hstack([corners, corners + sizes]).tolist()
            boxes = [
                {"index": int(classes[at]), "score": float(scores[at]), "box": edges[at]}
                for at in kept
            ]
            yield {"frame": number, "time": frame.time, "boxes": boxes}


class Worker:
    def __init__(self, kind: str, model: str) -> None:
        self.rows, self.network = {"sound": sound_rows, "video": video_rows}[kind], Network(model)

    def lines(self, path: str) -> str:
        id = {"id": Path(path).name}
        return "".join(f"{json.dumps(id | row)}\n" for row in self.rows(self.network, path))

    def __call__(self, row: dict) -> dict:
        return {"lines": self.lines(row["item"])}


def ray_data(kind: str, model: str, paths: list[str]) -> Iterator[str]:
    import ray._private.node

    ray._private.node.Node.start_api_server = lambda *_, **__: None  # it probes cloud metadata
    ray.init("local", include_dashboard=False, num_cpus=CORES)
    rows = ray.data.from_items(paths, override_num_blocks=len(paths)).map(
        Worker,
        fn_constructor_args=(kind, model),
        compute=ray.data.ActorPoolStrategy(size=CORES, max_tasks_in_flight_per_actor=1),
        num_cpus=0.5,
    )
    return (row["lines"] for row in rows.iter_rows())


def in_daft(kind: str, model: str, paths: list[str]) -> Iterator[str]:
    import daft

    @daft.cls(max_concurrency=CORES, use_process=True)
    class Lines:
        def __init__(self) -> None:
            self.worker = Worker(kind, model)

        @daft.method.batch(return_dtype=daft.DataType.string(), batch_size=1)
        def of(self, paths: daft.Series) -> list[str]:
            return list(map(self.worker.lines, paths.to_pylist()))

    files = daft.from_pydict({"path": paths}).into_batches(1)
    return (row["lines"] for row in files.select(lines=Lines().of(files["path"])).iter_rows())


if __name__ == "__main__":
    peer, kind, model, folder, results = sys.argv[1:]
    paths = sorted(map(str, Path(folder).iterdir()))
    with Path(results).open("w") as file:
        file.writelines({"ray-data": ray_data, "daft": in_daft}[peer](kind, model, paths))
