"""`shoal.compile`: chooses and starts backends in this process, with no Ray."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from shoal.api.arguments import (
    ModelSource,
    PathLike,
    as_model,
    check_count,
    read_artifacts,
    resolved_keys,
    resolved_values,
    several,
    split_names,
)
from shoal.api.local import CompiledNetwork
from shoal.backends.backend import Backend
from shoal.backends.host.device import Artifact, Device
from shoal.backends.host.plugins import Plugin, check_rules, installed_plugins, plugin_files
from shoal.backends.host.registry import BUILT_IN, SHIPPED, shipped_class, start
from shoal.backends.host.resources import usable_cores
from shoal.backends.identity import BackendId
from shoal.graph.errors import BackendError
from shoal.scheduler.planning.decomposition import for_backends, fused_part
from shoal.scheduler.planning.offers import Constraints

log = logging.getLogger(__name__)

BackendChoice = str | Backend | type[Backend]


def compile(
    model: ModelSource,
    backends: str | Sequence[BackendChoice] | None = None,
    threads: int | None = None,
    *,
    backend_options: Mapping[str, Mapping[str, Any]] | None = None,
    plugins: Iterable[PathLike] = (),
    plugin_dirs: Iterable[PathLike] = (),
    artifacts: Mapping[str, PathLike | Artifact] | None = None,
    pin: Mapping[str | int, str] | None = None,
    unsupported: Collection[str | int] = (),
    batch_size: int | None = None,
    stateful: bool | None = None,
) -> CompiledNetwork:
    """Compiles a model to run in this process.

    Each node goes to the first of `backends` that takes it. They are ids, classes or instances.
    Left out, they are the plug-ins given here, then CpuAcc, then CpuRef, and the plug-ins'
    outputs are checked.
    """
    check_count(threads, "threads")
    check_count(batch_size, "batch_size")
    model = as_model(model, stateful)
    kinds = _load_plugins(several(plugins), several(plugin_dirs))
    named = backends is not None
    if backends is None:
        backends = [*kinds, *(name for name, its in BUILT_IN.items() if its.device_type == "cpu")]
    elif isinstance(backends, str):
        backends = split_names(backends)
    chosen = _choose(backends, kinds)
    known = [*SHIPPED, *kinds, *chosen]
    options = resolved_keys(backend_options, known)
    files = read_artifacts(resolved_keys(artifacts, known))
    constraints = Constraints(resolved_values(pin, known), several(unsupported))
    with ExitStack() as started:
        devices: list[Device] = []
        absent: dict[str, str] = {}
        for name, choice in chosen.items():
            try:
                if not isinstance(choice, Backend):
                    kind = shipped_class(choice) if isinstance(choice, str) else choice
                    choice = start(kind, options.get(name, {}), threads=threads, named=named)
                    started.callback(choice.close)
                devices.append(Device(choice))
            except BackendError as error:
                if name in options or len(absent) + 1 == len(chosen):
                    raise
                log.warning("%s is left out: %s", name, error)
                absent[name] = str(error)
        if not all(device.is_built_in for device in devices):
            fused = fused_part(model.graph)
            model = for_backends(model, [device.refusals(fused) for device in devices])
        threads = threads or usable_cores()
        network = CompiledNetwork(
            model, devices, constraints, files, threads, absent, batch_size, named
        )
        network.resources.push(started.pop_all())
        return network


def _choose(
    backends: Iterable[BackendChoice], kinds: dict[str, type[Backend]]
) -> dict[str, BackendChoice]:
    chosen: dict[str, BackendChoice] = {}
    for choice in backends:
        if isinstance(choice, str | int):
            name = BackendId(choice)
            # Looking for installed plug-ins is slow, and imports them: only an unknown id does so.
            if name.casefold() not in map(str.casefold, [*SHIPPED, *kinds]):
                _add_tolerantly(kinds, installed_plugins())
            name = name.resolve([*SHIPPED, *kinds])
            chosen.setdefault(name, kinds.get(name, name))
        else:
            check_rules(choice if isinstance(choice, type) else type(choice))
            chosen.setdefault(choice.id, choice)
    return chosen


def _load_plugins(
    files: Iterable[PathLike], folders: Iterable[PathLike]
) -> dict[str, type[Backend]]:
    kinds: dict[str, type[Backend]] = {}
    for path in files:
        _add(kinds, Plugin.read(path))
    _add_tolerantly(kinds, [Plugin.read(p) for folder in folders for p in plugin_files(folder)])
    return kinds


def _add(kinds: dict[str, type[Backend]], plugin: Plugin) -> None:
    for kind in plugin.load():
        if kind.id.casefold() in map(str.casefold, [*SHIPPED, *kinds]):
            raise BackendError(f"{plugin.origin}: the id {kind.id} is taken")
        kinds[kind.id] = kind


def _add_tolerantly(kinds: dict[str, type[Backend]], plugins: Iterable[Plugin]) -> None:
    for plugin in plugins:
        try:
            _add(kinds, plugin)
        except BackendError as error:
            log.warning("a plug-in is left out: %s", error)
