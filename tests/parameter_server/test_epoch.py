"""An epoch's bookkeeping, with the test in the dispatcher's place."""

import pytest

import replicax as rx
from replicax.parameter_server.call_queue import Call
from replicax.parameter_server.engine.epoch import Epoch
from replicax.parameter_server.engine.membership import Membership
from replicax.parameter_server.ledger import CallLedger
from replicax.parameter_server.protocol import ConnectedTask
from replicax.parameter_server.roster import TaskRoster
from replicax.parameter_server.shipping import Shipper


class Cluster:
    def __init__(self, live):
        jobs = {"worker": [f"127.0.0.1:{port}" for port in (1, 2, 3)], "ps": ["127.0.0.1:4"]}
        self.membership, self.ledger = (
            Membership(TaskRoster.of(rx.ClusterSpec(jobs)), 9),
            CallLedger(),
        )
        self.set_live(*live)
        call = Call(Shipper(3).share(abs), Shipper(3).pickle(()), 0, abs)
        self.epoch = Epoch(call, 0, 1, self.membership, self.ledger)

    def set_live(self, *live):
        self.membership.members = {f"worker {i}": ConnectedTask("", "") for i in live}
        self.membership.ever_seen.update(self.membership.members)

    def take(self):
        batches = {batch.position.worker: batch for batch in self.epoch.ready_batches(2)}
        for call in [call for batch in batches.values() for call in batch.calls]:
            call.number = self.ledger.open() if call.number is None else call.number
        return batches


def test_a_lost_workers_share_moves_on_with_the_same_call_numbers():
    cluster = Cluster([0, 1, 2])
    first = cluster.take()
    assert cluster.take() == {}
    unanswered = first[0].calls[1].number
    first[0].finish([b"a"], None, False)
    first[2].finish([b"d"], None, True)
    cluster.set_live(1, 2)

    (moved,) = cluster.take().values()
    assert (str(moved.worker), moved.position.offset) == ("worker 2", 1)  # The idle one.
    assert moved.calls[0].number == unanswered
    moved.finish([b"b"], None, True)
    first[1].finish([b"c"], None, True)
    assert cluster.take() == {}
    assert cluster.epoch.ended.is_set()
    assert cluster.epoch.results() == [b"a", b"b", b"c", b"d"]
    assert not cluster.ledger.finished().unfinished


def test_after_an_error_it_sends_no_more_and_waits_for_running_batches():
    cluster = Cluster([0, 1, 2])
    batches = cluster.take()
    batches[0].finish([], KeyError("first"), False)
    batches[1].finish([b"a"], None, False)
    assert cluster.take() == {}
    assert not cluster.epoch.ended.is_set()
    batches[2].finish([], KeyError("second"), False)
    assert cluster.take() == {}
    assert cluster.epoch.ended.is_set()
    assert not cluster.ledger.finished().unfinished
    with pytest.raises(KeyError, match="first"):
        cluster.epoch.results()


def test_a_share_waits_for_its_worker_to_start_but_not_for_ever():
    cluster = Cluster([0, 1])
    assert list(cluster.take()) == [0, 1]
    cluster.membership.needed_since = float("-inf")
    assert list(cluster.take()) == [2]


def test_with_no_live_worker_it_ends_with_their_names():
    cluster = Cluster([])
    assert cluster.take() == {}
    assert not cluster.epoch.ended.is_set()
    cluster.membership.patience, cluster.membership.workers_silent_for = 0, 1
    assert cluster.take() == {}
    assert cluster.epoch.ended.is_set()
    with pytest.raises(RuntimeError, match="No worker is alive.*worker 0, worker 1, worker 2"):
        cluster.epoch.results()
