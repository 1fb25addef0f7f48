"""The versions that a cluster's machines must share, as the head's key-value store has them."""

import hashlib
import importlib.metadata
import json
import os
import platform
from functools import cache
from pathlib import Path

import ray
from ray import _raylet
from ray._common.usage.usage_constants import CLUSTER_METADATA_KEY
from ray._private import ray_constants, worker

from shoal.cluster.auth.address import CONNECT_SECONDS, Address

VERSION_KEY = b"shoal version"
REFUSALS = b"shoal refusals"  # a namespace, with a key for each board


def own_versions() -> dict[str, str]:
    """Machines exchange pickles of Shoal's classes, so its version has a hash of its source."""
    version = f"{importlib.metadata.version('shoal')}+{_build()}"
    return {"Shoal": version, "Ray": ray.__version__, "Python": platform.python_version()}


@cache
def _build() -> str:
    """The same in a checkout, whose layers are links, as where they are installed."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    walk = os.walk(root, followlinks=True)
    for file in sorted(f"{folder}/{name}" for folder, _, names in walk for name in names):
        if file.endswith(".py"):
            digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:8]


def head_versions(head: Address) -> dict[str, str]:
    """The versions that it reports: none while it starts, and no Shoal if it is a plain Ray."""
    ask = _raylet.GcsClient(address=str(head)).internal_kv_get
    versions = {}
    if metadata := ask(CLUSTER_METADATA_KEY, ray_constants.KV_NAMESPACE_CLUSTER, CONNECT_SECONDS):
        stated = json.loads(metadata)
        versions = {"Ray": stated["ray_version"], "Python": stated["python_version"]}
    if version := ask(VERSION_KEY, None, CONNECT_SECONDS):
        versions["Shoal"] = version.decode()
    return versions


def mismatch(theirs: dict[str, str], holder: str = "this machine") -> str | None:
    """How the head's versions differ from ours. Python's patch number may."""
    for name, mine in own_versions().items():
        stated = theirs.get(name, mine)
        parts = 2 if name == "Python" else None
        if stated.split(".")[:parts] != mine.split(".")[:parts]:
            wanted = ".".join(stated.split(".")[:parts])
            return f"has {name} {stated}, and {holder} has {name} {mine}: install {name} {wanted}"
    return None


def record_refusal(head: Address, board: str, reason: str) -> None:
    put = _raylet.GcsClient(address=str(head)).internal_kv_put
    put(board.encode(), reason.encode(), True, REFUSALS, CONNECT_SECONDS)


def refusals() -> dict[str, str]:
    """By board, since the head started."""
    store = worker.global_worker.gcs_client
    names = store.internal_kv_keys(b"", REFUSALS)
    return {name.decode(): store.internal_kv_get(name, REFUSALS).decode() for name in names}
