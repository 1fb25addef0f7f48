"""A board's own process: it runs the Ray node, tells the roster how it is, and drains it."""

import logging
from contextlib import ExitStack
from multiprocessing.connection import Connection

from shoal.backends.registry import BUILT_IN
from shoal.cluster.auth.handshake import admitted, presenting
from shoal.cluster.auth.token import home
from shoal.cluster.controller.plugin_store import read_plugins
from shoal.cluster.daemon.service import BoardConfig, as_child
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.plugin_watcher import PluginFolders
from shoal.cluster.protocol.host_status import read_host_status
from shoal.cluster.protocol.state import BackendSettings
from shoal.cluster.ray_runtime.node import QuietNode, Role, attached, running_node
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.graph.errors import ClusterError

REPORT_SECONDS = 1.0


def serve(post: BoardConfig, keeper: Connection) -> None:
    """Until the keeper hangs up, or the head is lost."""
    folders = PluginFolders(post.plugin_dirs)
    with ExitStack() as held:
        node = _start_node(post, held)
        post.token.save()
        held.enter_context(attached(*node.door))
        controller = ControllerClient(BackendSettings())
        held.callback(controller.close)
        controller.want(dict.fromkeys(BUILT_IN, False))
        if post.is_head:
            record = home() / "plugged"
            controller.ask("restore", record, read_plugins(record))
        held.enter_context(folders.followed(controller))
        controller.ask("report", node.node_id, read_host_status())
        keeper.send(None)
        while not keeper.poll(REPORT_SECONDS):
            if node.dead_processes():
                raise ClusterError("the Ray node has ended")
            controller.ask("report", node.node_id, read_host_status())
        controller.ask("leave", node.node_id)


def _start_node(post: BoardConfig, held: ExitStack) -> QuietNode:
    head = post.head.resolved()
    if post.is_head:
        head.check_free()
        held.enter_context(presenting(post.token, head.host))
        return held.enter_context(
            running_node(Role.HEAD, head, node_resources(), head.host, post.name)
        )
    ip = held.enter_context(admitted(head, [post.token]))
    return held.enter_context(running_node(Role.BOARD, head, node_resources(), ip, post.name))


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    as_child(serve)
