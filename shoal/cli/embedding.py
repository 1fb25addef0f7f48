"""Starts a command's embedded Ray early, in parallel with its imports."""

from collections.abc import Mapping
from typing import Any

import click


def start_ray_early(flags: Mapping[str, Any]) -> None:
    """Call it before the command's own imports, which it then overlaps."""
    if not (flags["address"] or flags["in_process"]):
        from shoal.cluster.ray_runtime.prestart import prestarted_node

        click.get_current_context().with_resource(prestarted_node())
