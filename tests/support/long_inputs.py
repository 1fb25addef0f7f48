"""Jobs over one long file, which a test can keep from ending."""

import numpy as np
from onnx import parser

from shoal import demo

from support.jobs import write
from support.media import chirp, moving, save_sound, save_video

KINDS = ("recording", "stream", "video", "table")

# Notes each call's board. While the file `hold` is there, a process slows down with each call.
HOOK = """
import itertools, pathlib, socket, time

calls = itertools.count()

def row(outputs):
    folder = pathlib.Path({folder!r})
    with (folder / "calls").open("a") as file:
        print(socket.gethostname(), file=file)
    if (folder / "hold").exists():
        time.sleep(min(next(calls) / 5000, 0.2))
    return {{"values": [values.ravel()[:10] for values in outputs.values()]}}
"""


def _onnx(graph):
    return parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> {graph}'
    ).SerializeToString()


def doubling(size):
    return _onnx(f"g (float[1, {size}] x) => (float[1, {size}] y) {{ y = Add(x, x) }}")


def running_sum(size):
    """Its state is an input and an output."""
    return _onnx(f"""
        g (float[1, {size}] x, float[1, 1] before) => (float[1, {size}] y, float[1, 1] after) {{
            y = Add(x, before)
            after = ReduceMax(y)
        }}""")


def lay_out(kind, folder):
    """Returns the arguments of `shoal`, without the results."""
    folder = folder.resolve()
    hook = write(folder / "row.py", HOOK.format(folder=str(folder)))
    if kind == "video":
        job = demo.MODEL, save_video(folder / "long.mp4", moving(1500), g="25")
    elif kind == "table":
        cells = np.random.default_rng(0).normal(size=(1500, 3)).round(3).tolist()
        table = write(folder / "long.jsonl", "".join(f'{{"x": {cell}}}\n' for cell in cells))
        job = write(folder / "twice.onnx", doubling(3)), table, "--column", "x"
    else:
        sound = save_sound(folder / "long.flac", chirp(600, 8000, 1), 8000)
        model = running_sum(2000) if kind == "stream" else doubling(2000)
        job = write(folder / f"{kind}.onnx", model), sound, "--sample-rate", "4000"
    return "run", *job, "--postprocess", f"{hook}:row"
