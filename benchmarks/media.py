"""Jobs over recordings and videos as whole processes: `shoal run` against Ray Data and Daft.

    python benchmarks/media.py sound [--minutes 120]     # YAMNet over stereo MP3 at 44.1 kHz
    python benchmarks/media.py video [--minutes 10]      # YOLOv8n on every frame of 720p H.264
    python benchmarks/media.py memory [--minutes 720]    # one recording, against one of 10 minutes

The peers need `pip install 'ray[data]' daft opencv-python-headless`. They cannot share one file
among cores, so the minutes are spread over a file for each core. Each contender first runs a small
job to warm every cache; then they take turns. Memory is measured as in jobs.py.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import av
import numpy as np
from jobs import CORPUS, HERE, SHOAL, measure
from PIL import Image

PEERS = (sys.executable, HERE / "media_peers.py")
CORES = len(os.sched_getaffinity(0))
YAMNET = CORPUS / "models" / "tfs_yamnet.tflite"
YOLO = CORPUS / "recent" / "ultralytics_yolov8n_dynrange.tflite"
SIZE, FRAME_RATE, SCENES, SCENE_FRAMES = (1280, 720), 25, 10, 50


def encode_speech(path: Path) -> None:
    source = av.open(CORPUS / "recent" / "sentences_16k.wav")
    with source, av.open(path, "w") as file:
        stream = file.add_stream("libmp3lame", 44_100, layout="stereo", bit_rate=128_000)
        for frame in (*source.decode(audio=0), None):
            file.mux(stream.encode(frame))


def encode_scenes(path: Path) -> None:
    """Each scene pans over a photo."""
    photos = sorted((CORPUS / "inputs" / "imagenet200").glob("*.jpg"))[:: 200 // SCENES]
    with av.open(path, "w") as file:
        options = {"preset": "veryfast"}
        stream = file.add_stream("libx264", FRAME_RATE, options, bit_rate=2_500_000)
        stream.width, stream.height = SIZE
        for photo in photos:
            scene = Image.open(photo).convert("RGB").resize([n + 4 * SCENE_FRAMES for n in SIZE])
            for step in range(SCENE_FRAMES):
                view = scene.crop((3 * step, step, 3 * step + SIZE[0], step + SIZE[1]))
                file.mux(stream.encode(av.VideoFrame.from_image(view)))
        file.mux(stream.encode(None))


def repeat(clip: Path, path: Path, seconds: float) -> None:
    """Copies the clip's packets over and over, up to the first key frame after `seconds`."""
    with av.open(path, "w") as file:
        stream, offset = None, 0
        while True:
            with av.open(clip) as source:
                stream = stream or file.add_stream_from_template(source.streams[0])
                packets = [packet for packet in source.demux() if packet.size]
                start, end = packets[0].pts, max(p.pts + p.duration for p in packets)
                for packet in packets:
                    packet.pts, packet.dts = (t + offset - start for t in (packet.pts, packet.dts))
                    if packet.is_keyframe and packet.pts * packet.time_base >= seconds:
                        return
                    packet.stream = stream
                    file.mux(packet)
                offset += end - start


def lay_out(clip: Path, folder: Path, minutes: float, files: int) -> Path:
    folder.mkdir()
    for number in range(files):
        repeat(clip, folder / f"{number}{clip.suffix}", 60 * minutes / files)
    return folder


def best_classes(results: Path) -> list[int | None]:
    """Of each window, or of each frame's best box."""
    rows = sorted(map(json.loads, results.read_text().splitlines()), key=lambda row: row["id"])
    found = (row["top"] if "top" in row else row["boxes"] for row in rows)
    return [entries[0]["index"] if entries else None for entries in found]


def speed(kind: str, clip: Path, minutes: float, files: int, rounds: int) -> None:
    model, flags = (YAMNET, ("--top-k", 3)) if kind == "sound" else (YOLO, ())
    here = *flags, "--in-process"
    contenders: dict[str, Callable[[Path], tuple]] = {
        "shoal run": lambda folder: (*SHOAL, model, folder, *flags, "-o"),
        "shoal run --in-process": lambda folder: (*SHOAL, model, folder, *here, "-o"),
        "Ray Data, LiteRT": lambda folder: (*PEERS, "ray-data", kind, model, folder),
        "Daft, LiteRT": lambda folder: (*PEERS, "daft", kind, model, folder),
    }
    small = lay_out(clip, clip.parent / "small", 0.05, files)
    whole = lay_out(clip, clip.parent / "whole", minutes, files)
    runs, answers = defaultdict(list), {}
    for turn, folder in enumerate([small] + [whole] * rounds):
        for number, (name, command) in enumerate(contenders.items()):
            results = clip.parent / f"{turn}-{number}.jsonl"
            runs[name].append(measure(command(folder), results))
            answers[name] = best_classes(results)
    ours = answers["shoal run"]
    seconds = {name: median(run.seconds for run in runs[name][1:]) for name in contenders}
    print(f"{minutes:g} minutes of {kind} in {files} files, {len(ours):,} rows, ", end="")
    print(f"on {CORES} cores, median of {rounds}\n")
    print("| job | time | against `shoal run` | peak memory | same best class |")
    print("|---|---:|---:|---:|---:|")
    for name, (_, *timed) in runs.items():
        same = np.mean([own == other for own, other in zip(ours, answers[name], strict=True)])
        print(
            f"| {name} | {seconds[name]:.1f} s | {seconds[name] / seconds['shoal run']:.2f} "
            f"| {max(run.megabytes for run in timed):,.0f} MB | {same:.1%} |"
        )


def memory(clip: Path, minutes: float) -> None:
    print("| recording | time | peak memory |")
    print("|---:|---:|---:|")
    for turn, length in enumerate([0.05, 10, minutes]):  # the first warms the caches
        folder = lay_out(clip, clip.parent / str(turn), length, 1)
        run = measure((*SHOAL, YAMNET, folder, "--top-k", 3, "-o"), folder.with_suffix(".jsonl"))
        if turn:
            print(f"| {length:g} minutes | {run.seconds:.1f} s | {run.megabytes:,.0f} MB |")


def main() -> None:
    defaults = {"sound": 120, "video": 10, "memory": 720}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=defaults)
    parser.add_argument("--minutes", type=float, help="of input, in all")
    parser.add_argument("--files", type=int, default=CORES)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    minutes = given.minutes or defaults[given.what]
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        if given.what == "video":
            encode_scenes(clip := Path(scratch, "clip.mp4"))
        else:
            encode_speech(clip := Path(scratch, "clip.mp3"))
        if given.what == "memory":
            memory(clip, minutes)
        else:
            speed(given.what, clip, minutes, given.files, given.rounds)


if __name__ == "__main__":
    main()
