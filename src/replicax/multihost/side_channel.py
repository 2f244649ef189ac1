"""Builds the side channel from the rendezvous: each host connects to its parent in the tree."""

import contextlib
import socket
import threading

from replicax.cluster.address import Address, listen
from replicax.cluster.roles import HostList
from replicax.multihost import tree
from replicax.multihost.hub import Hub
from replicax.multihost.json_socket import JsonSocket
from replicax.multihost.relay import Relay, TreeNode
from replicax.multihost.rendezvous import gather_hosts, report_to_chief
from replicax.multihost.timeouts import Timeouts

_FILES_TO_SPARE = 1024


def open_side_channel(
    listener: socket.socket | None, members: HostList, timeouts: Timeouts
) -> tuple[JsonSocket, str | None]:
    """Meets the other hosts. Only the chief has a `listener`.

    Returns the connection for this host's client, and an IP address at which all can reach it.
    """
    if listener is None:
        return _join_tree(members, timeouts)
    _allow_open_files(2 * len(members.names) + _FILES_TO_SPARE)  # JAX's service needs as many.
    others = gather_hosts(listener, members, timeouts.startup)
    own_ip = _own_ip(members, *others.values())
    for host, channel in others.items():
        parent = tree.path_to(host, len(members.names))[-2].start
        channel.send({"kind": "go", "parent": others[parent].greeting["relay"] if parent else None})
    children = {branch.start: others.pop(branch.start) for branch in _own_branches(members)}
    for channel in others.values():
        channel.close()
    own_end, node_end = map(JsonSocket, socket.socketpair())
    _start(Hub({0: node_end, **children}, members.names, timeouts), "hub")
    return own_end, own_ip


def _join_tree(members: HostList, timeouts: Timeouts) -> tuple[JsonSocket, str | None]:
    chief, path = members.addresses[0], tree.path_to(members.index, len(members.names))
    expected = {branch.start for branch in _own_branches(members)}
    with listen(Address(chief.host, 0)) if expected else contextlib.nullcontext() as listener:

        def introduce(channel: JsonSocket) -> dict[str, object]:
            """Where this host's children can reach it. On the chief's machine, as they do that."""
            host = _own_ip(members, channel) or chief.host
            return {"relay": listener and [host, listener.getsockname()[1]]}

        upward = report_to_chief(members, timeouts.startup, introduce=introduce)
        own_ip, parent = _own_ip(members, upward), path[-2].start
        if parent:
            upward.close()
            address = Address(*upward.greeting["parent"])
            upward = report_to_chief(members, timeouts.startup, (parent, address))
        if listener is None:
            return upward, own_ip
        children = gather_hosts(listener, members, timeouts.startup, expected)
    for channel in children.values():
        channel.send({"kind": "go"})
    own_end, node_end = map(JsonSocket, socket.socketpair())
    children = {members.index: node_end, **children}
    _start(Relay(children, len(path[-1]), members.names, parent, upward), "relay")
    return own_end, own_ip


def _own_branches(members: HostList) -> list[range]:
    return tree.branches(tree.path_to(members.index, len(members.names))[-1])


def _own_ip(members: HostList, *channels: JsonSocket) -> str | None:
    ips = {Address(c.socket.getsockname()[0].removeprefix("::ffff:"), 0) for c in channels}
    all_local = members.addresses[0].is_loopback
    return min((ip.host for ip in ips if all_local or not ip.is_loopback), default=None)


def _start(node: TreeNode, name: str) -> None:
    threading.Thread(target=node.serve, name=f"replicax-{name}", daemon=True).start()


def _allow_open_files(count: int) -> None:
    """Raises the soft limit, which is often 1,024, as far as the hard one lets us."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(count, hard) if hard > 0 else count, hard)
            )
