"""The agent: it runs a board's Ray node, reports its status to the controller, and drains it."""

import logging
from contextlib import ExitStack
from multiprocessing.connection import Connection

from shoal.backends.host.registry import BUILT_IN
from shoal.cluster.auth.token import home
from shoal.cluster.controller.plugin_store import read_plugins
from shoal.cluster.daemon.service import BoardConfig, as_child
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.plugin_watcher import PluginFolders
from shoal.cluster.protocol.host_status import read_host_status
from shoal.cluster.protocol.state import BackendSettings
from shoal.cluster.ray_runtime.handshake import authenticated, using_token
from shoal.cluster.ray_runtime.node import QuietNode, Role, attached, running_node
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.graph.errors import ClusterError

REPORT_SECONDS = 1.0


def serve(config: BoardConfig, service: Connection) -> None:
    """Runs until the service closes the pipe, or the head is lost."""
    folders = PluginFolders(config.plugin_dirs)
    with ExitStack() as held:
        node = _start_node(config, held)
        config.token.save()
        held.enter_context(attached(*node.endpoint))
        controller = ControllerClient(BackendSettings())
        held.callback(controller.close)
        controller.want(dict.fromkeys(BUILT_IN, False))
        if config.is_head:
            record = home() / "plugged"
            controller.ask("restore", record, read_plugins(record))
        held.enter_context(folders.watching(controller))
        controller.ask("report", node.node_id, read_host_status())
        service.send(None)
        while not service.poll(REPORT_SECONDS):
            if node.dead_processes():
                raise ClusterError("the Ray node has ended")
            controller.ask("report", node.node_id, read_host_status())
        controller.ask("leave", node.node_id)


def _start_node(config: BoardConfig, held: ExitStack) -> QuietNode:
    head = config.head.resolved()
    if config.is_head:
        head.check_free()
        held.enter_context(using_token(config.token, head.host))
        return held.enter_context(
            running_node(Role.HEAD, head, node_resources(), head.host, config.name)
        )
    ip = held.enter_context(authenticated(head, [config.token]))
    return held.enter_context(running_node(Role.BOARD, head, node_resources(), ip, config.name))


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    as_child(serve)
