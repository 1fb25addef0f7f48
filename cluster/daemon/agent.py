"""The agent: it runs a board's Ray node, reports its status to the controller, and drains it."""

import itertools
import logging
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

from shoal.backends.host.registry import BUILT_IN
from shoal.cluster.auth.token import home
from shoal.cluster.controller.plugin_store import read_plugins
from shoal.cluster.daemon.logs import trim_file, trim_folder
from shoal.cluster.daemon.service import BoardConfig, as_child
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.plugin_watcher import PluginFolders
from shoal.cluster.protocol.host_status import read_host_status
from shoal.cluster.protocol.state import BackendSettings
from shoal.cluster.ray_runtime.handshake import authenticated, using_token
from shoal.cluster.ray_runtime.node import QuietNode, Role, attached, running_node
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.cluster.ray_runtime.versions import own_versions
from shoal.graph.errors import ClusterError

REPORT_SECONDS = 1.0
TRIM_REPORTS = 10  # between looks at the logs


def serve(config: BoardConfig, service: Connection) -> None:
    """Runs until the service closes the pipe, or the head is lost."""
    folders, version = PluginFolders(config.plugin_dirs), own_versions()["Shoal"]
    with ExitStack() as held:
        node = _start_node(config, held)
        held.enter_context(attached(*node.endpoint))
        controller = ControllerClient(BackendSettings())
        held.callback(controller.close)
        controller.want(dict.fromkeys(BUILT_IN, False))
        if config.is_head:
            record = home() / "plugged"
            controller.ask("restore", record, read_plugins(record))
        held.enter_context(folders.watching(controller))
        controller.ask("report", node.node_id, read_host_status(version))
        service.send(None)
        for count in itertools.count():
            if service.poll(REPORT_SECONDS):
                break
            if count % TRIM_REPORTS == 0:
                trim_folder(Path(node.get_logs_dir_path()))
                trim_file(config.log)
            if node.dead_processes():
                raise ClusterError("the Ray node has ended")
            controller.ask("report", node.node_id, read_host_status(version))
        controller.ask("leave", node.node_id)


def _start_node(config: BoardConfig, held: ExitStack) -> QuietNode:
    head = config.head.resolved()
    if config.is_head:
        head.check_free()
        role, ip, token = Role.HEAD, head.host, config.token
        held.enter_context(using_token(token, ip))
    else:
        ip, accepted = held.enter_context(authenticated(head, config.token.choices, config.name))
        role, token = Role.BOARD, accepted or config.token
    node = held.enter_context(running_node(role, head, node_resources(), ip, config.name))
    token.save()
    return node


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    as_child(serve)
