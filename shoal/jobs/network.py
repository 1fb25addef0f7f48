"""Where a job runs: on an embedded Ray, on a cluster, or in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import shoal
from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.jobs.options import FileName
from shoal.wording import Notify


@contextmanager
def open_network(
    model: Model,
    notify: Notify,
    *,
    backends: Sequence[str] | None = None,
    address: str | None = None,
    in_process: bool = False,
    plugin_dirs: Sequence[FileName] = (),
) -> Iterator[Any]:
    if in_process and address:
        raise InputError("--in-process and --address exclude each other")
    if in_process:
        with shoal.compile(model, backends, plugin_dirs=plugin_dirs) as compiled:
            yield compiled
        return
    with shoal.Runtime(address, plugin_dirs=plugin_dirs) as runtime:
        network = runtime.prepare(model, backends=backends, wait_for_gpus=False)
        yield network
        # An embedded Ray ends with the job, so short jobs alone would never fill the cache.
        if not address and any(stage.backend == "GpuAcc" for stage in network.loading):
            notify(
                "the job ended before GpuAcc was ready; "
                "if this model is new to it, `shoal plan MODEL` compiles it for later jobs"
            )
