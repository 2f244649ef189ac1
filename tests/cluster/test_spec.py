"""ClusterSpec and addresses."""

import pickle
import socket

import pytest

import replicax as rx
from replicax.cluster.address import listen, parse_address

JOBS = {"worker": ["w0.invalid:1", "w1.invalid:2"], "ps": ["p0.invalid:3"]}


def test_dense_sparse_and_empty_jobs():
    spec = rx.ClusterSpec({"worker": {"10": "k:1", "2": "c:1"}, "ps": ("p:1",), "idle": []})
    assert spec.jobs == ["worker", "ps", "idle"]
    assert spec.task_indices("worker") == [2, 10]
    assert spec.num_tasks("worker") == 2
    assert spec.task_address("worker", "2") == "c:1"
    assert spec.job_tasks("worker") == [None, None, "c:1", *[None] * 7, "k:1"]
    assert spec.job_tasks("idle") == []
    assert spec.as_dict() == {"worker": {2: "c:1", 10: "k:1"}, "ps": ["p:1"], "idle": {}}


def test_a_spec_is_a_value():
    jobs = {"worker": ["a:1"]}
    spec = rx.ClusterSpec(jobs)
    jobs["worker"].append("b:1")
    spec.as_dict()["worker"].append("c:1")
    same = [rx.ClusterSpec({"worker": {0: "a:1"}}), pickle.loads(pickle.dumps(spec))]
    assert all(other == spec and hash(other) == hash(spec) for other in same)
    assert spec != rx.ClusterSpec(jobs)


def test_cluster_def_has_tensorflows_bytes():
    message = rx.ClusterSpec({"worker": ["w0.invalid:1"], "ps": ["p0.invalid:3"]}).as_cluster_def()
    recorded = bytes.fromhex(
        "0a160a02707312100800120c70302e696e76616c69643a33"
        "0a1a0a06776f726b657212100800120c77302e696e76616c69643a31"
    )
    assert message.SerializeToString(deterministic=True) == recorded
    assert rx.ClusterSpec(type(message).FromString(recorded)).job_tasks("ps") == ["p0.invalid:3"]


@pytest.mark.parametrize(
    ("jobs", "error", "shown"),
    [
        (["a:1"], TypeError, "a:1"),
        ({"worker": "a:1"}, TypeError, "list of addresses"),
        ({"worker": [7]}, TypeError, "7"),
        ({"worker": {-1: "a:1"}}, ValueError, "-1"),
        ({"worker": {True: "a:1"}}, ValueError, "True"),
        ({"worker": {1: "a:1", "1": "b:1"}}, ValueError, "twice"),
        ({"worker": ["a:1"], "ps": [" A:1"]}, ValueError, "'A:1' is repeated: worker 0 and ps 0"),
        ({"worker": ["localhost:1", "127.0.0.1:1"]}, ValueError, "repeated"),
        ({"worker": ["a:65536"]}, ValueError, "65536"),
        ({"worker": ["a:http"]}, ValueError, "http"),
        ({"worker": ["a:-1"]}, ValueError, "-1"),
        ({"worker": ["a:"]}, ValueError, "bad port"),
        ({"worker": [":1"]}, ValueError, "no valid host"),
        ({"worker": ["a:1,b:2"]}, ValueError, "a:1,b:2"),
    ],
)
def test_bad_clusters_show_the_value_at_fault(jobs, error, shown):
    with pytest.raises(error, match=shown):
        rx.ClusterSpec(jobs)


def test_failed_lookups_list_what_there_is():
    with pytest.raises(ValueError, match=r"no job 'chief'.*'worker', 'ps'"):
        rx.ClusterSpec(JOBS).num_tasks("chief")
    with pytest.raises(ValueError, match=r"index is 3.*\[0, 1\]"):
        rx.ClusterSpec(JOBS).task_address("worker", 3)


def test_ipv6():
    address = parse_address("[::1]:2222")
    assert address == ("::1", 2222)
    assert str(address) == "[::1]:2222"
    assert address.is_loopback
    for text in ("::1", "[::1]", "fe80::1:2222"):
        with pytest.raises(ValueError, match=r"\[::1\]:2222"):
            parse_address(text)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = parse_address(f"localhost:{taken.getsockname()[1]}")
        with pytest.raises(RuntimeError, match=f"{address} is already in use"):
            listen(address)
