"""The roll call over real sockets, with a thread for each host."""

import concurrent.futures
import dataclasses
import socket

import pytest

from replicax.cluster.address import free_addresses, listen, parse_address
from replicax.cluster.roles import Roster
from replicax.multihost.rendezvous import gather_hosts, report_to_chief


@pytest.fixture
def roster():
    addresses = tuple(map(parse_address, free_addresses(3)))
    return Roster(("worker 0", "worker 1", "worker 2"), addresses, 0)


@pytest.fixture
def report(roster):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield lambda index, **changes: pool.submit(
            report_to_chief, dataclasses.replace(roster, index=index, **changes), 60
        )


def test_hosts_start_in_any_order_and_a_health_probe_does_no_harm(roster, report):
    early = report(2)
    with (
        listen(roster.addresses[0]) as listener,
        socket.create_connection(roster.addresses[0]) as probe,
    ):
        probe.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        late = report(1)
        channels = gather_hosts(listener, roster, 60)
    for index, future in ((1, late), (2, early)):
        channels[index].send(b'{"kind":"go"}\n{"kind":"next","for":%d}\n' % index)
        channel, rest = future.result()
        assert rest == [{"kind": "next", "for": index}]
        channel.close()
        channels[index].close()


def test_everyone_learns_who_is_missing_or_wrong(roster, report):
    with listen(roster.addresses[0]) as listener:
        twins = [report(1), report(1)]
        stranger = report(1, names=("worker 0", "worker 1"))
        with pytest.raises(
            RuntimeError, match=rf"worker 2 \({roster.addresses[2]}\) did not start"
        ):
            gather_hosts(listener, roster, 3)
    assert "different clusters" in str(stranger.exception())
    errors = sorted(str(twin.exception()) for twin in twins)
    assert errors[0].startswith("Two processes say they are worker 1")
    assert errors[1].startswith("worker 2")


def test_a_missing_chief_is_named(roster):
    with pytest.raises(RuntimeError, match=rf"worker 0 \({roster.addresses[0]}\) did not start"):
        report_to_chief(dataclasses.replace(roster, index=1), 0.2)
