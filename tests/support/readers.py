"""Each reader of bytes that may be damaged, as a function that returns or raises a ShoalError.

The seeded tests and tools/fuzz.py share them. Those that need files use the current folder.
"""

import hashlib
import os
import shutil
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from zipfile import ZipFile

import numpy as np

import shoal
from shoal.api.model_cache import HASH_BYTES, CacheEntry
from shoal.backends.cache import DiskCache, _checksum
from shoal.backends.gpu_acc import cl_context, files, tuner
from shoal.bench.baseline import Baseline
from shoal.cluster.controller.plugin_store import read_plugins
from shoal.graph.model import Model
from shoal.graph.serialization import dumps, loads
from shoal.jobs.sinks.record import Record

SAMPLES = Path(__file__).parents[1] / "stored" / "samples" / "1"
JOBS = {"top.jsonl": {"top_k": 1}, "top.csv": {"top_k": 1}, "raw.npz": {}}

# A valid model may take long over gigabytes.
SMALL_LIMITS = {"SHOAL_MAX_TENSOR_BYTES": str(1 << 20), "SHOAL_MAX_ITERATIONS": "20"}
AWKWARD = 0, 1, 2, 3, -1, -2, 127, 2**15, 2**24, 2**31 - 1, -(2**31), 0x7FC00000  # the last is NaN


def sample(name):
    return (SAMPLES / name).read_bytes()


def contents(results):
    """A zip's own headers differ between releases of Python."""
    if results.suffix != ".npz":
        return results.read_bytes()
    with ZipFile(results) as archive:
        return [(name, archive.read(name)) for name in archive.namelist()]


def mutant(data, random):
    """The same length, so that offsets and lengths still lead somewhere."""
    changed = bytearray(data)
    places = np.flatnonzero(np.frombuffer(data, np.uint8)) if any(data) else range(len(data))
    for at in random.choices(places, k=random.choice([1, 1, 2, 3])):
        match random.randrange(4):
            case 0:
                at -= at % 4
                changed[at : at + 4] = np.int32(random.choice(AWKWARD)).tobytes()
            case 1:
                changed[at] = random.choice([0, 1, 2, 3, 4, 127, 128, 255])
            case _:
                changed[at] ^= 1 << random.randrange(8)
    return bytes(changed[: len(data)])


def run(model, backends=("CpuRef",)):
    random = np.random.default_rng(0)
    with shoal.compile(model, backends=list(backends), threads=1) as network:
        shapes = ([2 if n is None else n for n in tensor.shape] for tensor in model.inputs)
        draws = (random.integers(0, 3, shape, np.uint8) for shape in shapes)
        network.run([x.astype(t.dtype) for x, t in zip(draws, model.inputs, strict=True)])


def model_file(data, **options):
    model = shoal.load(data)
    loads(dumps(model.graph))
    run(model, **options)


def packed_graph(data, **options):
    run(Model("model", "onnx", b"", loads(data)), **options)


def prepared_entry(payload):
    """Under a hash that matches, or nothing would get past that."""
    entry = CacheEntry("sample")
    _stored(hashlib.sha256(payload).digest() + payload, entry.path)
    return entry.read()


def compiled_entry(data):
    disk = DiskCache("sample")
    disk.put("key", b"machine code")
    _stored(data, *disk.folder.iterdir())
    found = disk.get("key")
    assert found in (None, b"machine code")
    return found


def gpu_programs(data):
    return files.read(_stored(data), cl_context.loads)


def gpu_tuning(data):
    return files.read(_stored(data), tuner._parse)


def baseline(data):
    return Baseline(_stored(data), "offline", [{}], tolerance=0.05)


def plugins(data):
    return read_plugins(_stored(data))


def _stored(data, path=Path("stored")):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


# Each with something sound for it to read.
CACHES = {
    prepared_entry: sample("prepared")[HASH_BYTES:],
    compiled_entry: b"machine code" + _checksum("key", b"machine code"),
    gpu_programs: sample("gpu-programs.bin"),
    gpu_tuning: sample("gpu-tuning.json"),
    baseline: sample("baseline.json"),
    plugins: sample("plugins"),
}


@cache
def network():
    return shoal.load(SAMPLES / "net.onnx")


def resume(results, record, **flags):
    """Runs the samples' job again, on its results and this record."""
    if not Path("photos").exists():
        for photo in shutil.copytree(SAMPLES / "photos", Path("photos")).iterdir():
            os.utime(photo, (0, 0))  # as when the job ran; git keeps no times
    Path(results).write_bytes(sample(results))
    Path(f"{results}.resume-wal").unlink(missing_ok=True)
    Path(f"{results}.resume").write_bytes(record)
    options = {"in_process": True, "backends": ["CpuRef"], "mean": 128, "std": 128}
    return shoal.run_job(network(), "photos", results, **JOBS[results], **options, **flags)


def resume_record(results, record):
    """Whatever the damage, no wrong row reaches the results, and --overwrite is a way out."""
    with suppress(shoal.ShoalError):
        if not resume(results, record).ran:
            assert contents(Path(results)) == contents(SAMPLES / results)
        return True
    try:
        with closing(Record(_stored(record), overwrite=True)) as fresh:
            fresh.start({}, afresh=True)
    except shoal.ShoalError as error:
        raise AssertionError("--overwrite did not start over") from error
    return False
