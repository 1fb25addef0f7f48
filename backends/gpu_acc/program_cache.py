"""Keeps compiled programs, in the user's cache folder or in a file that they name.

A driver may crash on a binary that is not its own. So a program's name holds a version and three
hashes: of the device, driver and generators; of the source; and of the binary. All must match.
"""

import hashlib
import logging
from pathlib import Path

import pyopencl as cl

from shoal.backends.cache import DiskCache, source_hash
from shoal.backends.gpu_acc import cl_context, files
from shoal.backends.gpu_acc.gpu import OPTIONS, Gpu

log = logging.getLogger(__name__)

VERSION = 1


class ProgramCache:
    def __init__(self, gpu: Gpu, path: Path | None) -> None:
        self._gpu, self._path = gpu, path
        self._folder = DiskCache("opencl")
        generators = source_hash(Path(__file__).with_name("kernels"))
        producer = f"{gpu.identity} {OPTIONS} {generators}"
        self._producer = f"shoal-{VERSION}/{_hash(producer.encode())}/"

    def program(self, source: str) -> cl.Program:
        key = f"{self._producer}{_hash(source.encode())}/"
        programs = self._valid(self._read(key))
        for name in [name for name in programs if name.startswith(key)]:
            try:
                return self._gpu.load(programs.pop(name))
            except cl.Error as error:
                log.warning("the driver refused a cached program, which is rebuilt: %s", error)
        program = self._gpu.compile(source)
        (binary,) = program.binaries
        self._write(key, programs | {key + _hash(binary): binary})
        return program

    def _valid(self, programs: dict[str, bytes]) -> dict[str, bytes]:
        ours = {
            name: binary for name, binary in programs.items() if name.startswith(self._producer)
        }
        valid = {name: binary for name, binary in ours.items() if name.endswith(_hash(binary))}
        place = self._path or self._folder.folder
        if len(ours) < len(programs):
            log.warning(
                "%s has programs of another device, driver or Shoal: they are rebuilt", place
            )
        if len(valid) < len(ours):
            log.warning("%s has damaged programs: they are rebuilt", place)
        return valid

    def _read(self, key: str) -> dict[str, bytes]:
        if self._path:
            return files.read(self._path, cl_context.loads) or {}
        entry = self._folder.get(key)
        return cl_context.loads(entry) if entry else {}

    def _write(self, key: str, programs: dict[str, bytes]) -> None:
        if self._path:
            files.write(self._path, cl_context.dumps(programs))
        else:
            self._folder.put(key, cl_context.dumps(programs))


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
