"""The rendezvous over real sockets, with a thread for each host."""

import concurrent.futures
import dataclasses
import socket

import pytest

from replicax.cluster.address import free_addresses, listen, parse_address
from replicax.cluster.roles import HostList
from replicax.multihost.rendezvous import gather_hosts, report_to_chief


@pytest.fixture
def members():
    addresses = tuple(map(parse_address, free_addresses(3)))
    return HostList(("worker 0", "worker 1", "worker 2"), addresses, 0)


@pytest.fixture
def report(members):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield lambda index, **changes: pool.submit(
            report_to_chief, dataclasses.replace(members, index=index, **changes), 60
        )


def test_hosts_start_in_any_order_and_a_health_probe_does_no_harm(members, report):
    early = report(2)
    with (
        listen(members.addresses[0]) as listener,
        socket.create_connection(members.addresses[0]) as probe,
    ):
        probe.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        late = report(1)
        channels = gather_hosts(listener, members, 60)
    for index, future in ((1, late), (2, early)):
        channels[index].send(b'{"kind":"go"}\n{"kind":"next","for":%d}\n' % index)
        channel = future.result()
        assert channel.receive() == [{"kind": "next", "for": index}]
        channel.close()
        channels[index].close()


@pytest.mark.slow
def test_everyone_learns_who_is_missing_or_wrong(members, report):
    with listen(members.addresses[0]) as listener:
        twins = [report(1), report(1)]
        stranger = report(1, names=("worker 0", "worker 1"))
        with pytest.raises(
            RuntimeError, match=rf"worker 2 \({members.addresses[2]}\) did not start"
        ):
            gather_hosts(listener, members, 1.5)
    assert "different clusters" in str(stranger.exception())
    errors = sorted(str(twin.exception()) for twin in twins)
    assert errors[0].startswith("Two processes say they are worker 1")
    assert errors[1].startswith("worker 2")


def test_a_missing_chief_is_named(members):
    with pytest.raises(RuntimeError, match=rf"worker 0 \({members.addresses[0]}\) did not start"):
        report_to_chief(dataclasses.replace(members, index=1), 0.2)
