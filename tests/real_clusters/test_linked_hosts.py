"""Two hosts with a link between them, which can be cut."""

import json
import os
import pathlib
import sys

import pytest
from distributed import Security

from replicax.cluster.tf_config import format_tf_config

TRAIN = pathlib.Path(__file__).with_name("train.py")


def start_training(network, hosts, mode):
    """As SageMaker would. Each host knows its own name as 127.0.1.1, as on Debian."""
    names = dict(zip(("algo-1", "algo-2"), network.ADDRESSES))
    for host, name in zip(hosts, names):
        host.names = names | {name: "127.0.1.1"}
    return [
        host.start(sys.executable, TRAIN, mode, SM_HOSTS=json.dumps([*names]), SM_CURRENT_HOST=name)
        for host, name in zip(hosts, names)
    ]


def test_training(network):
    for index, run in enumerate(start_training(network, network.linked_hosts(), "once")):
        status, output = run.result()
        assert status == 0, output
        assert f"trained on 2, chief {index == 0}" in output


@pytest.mark.parametrize("fault", ["cut link", "killed host"])
def test_a_fault_ends_the_job_and_names_the_other_host(network, fault):
    # A silent host is named after 16 s then, and JAX aborts the job after 20 s at the earliest.
    os.environ["REPLICAX_HEARTBEAT_TIMEOUT"] = "40"
    hosts = network.linked_hosts()
    chief, worker = runs = start_training(network, hosts, "endless")
    for run in runs:
        run.await_output("trained on 2")
    if fault == "cut link":
        hosts[1].ip("link set wire down")
    else:
        worker.popen.kill()
    status, output = chief.result()
    assert status != 0
    assert ("No sign of life from worker 1" if fault == "cut link" else "worker 1 died") in output
    assert worker.result()[0] != 0


COORDINATOR = """
import replicax as rx
files = {"ca_file": "cert.pem", "cert": "cert.pem", "key": "key.pem"}
strategy = rx.ParameterServerStrategy(rx.TFConfigClusterResolver(), security=files, timeout=150)
with strategy.scope():
    counter = rx.Variable(0)
coordinator = rx.ClusterCoordinator(strategy)
for _ in range(20):
    coordinator.schedule(counter.assign_add, (1,))
coordinator.join()
print("counted", int(counter))
"""
PROBE = """
import socket
with socket.create_connection(("far", 2223)) as probe:
    probe.sendall(b"GET /healthz HTTP/1.1\\r\\n\\r\\n")
    probe.recv(100)
"""


def test_parameter_servers_with_tls(network, tmp_path):
    near, far = network.linked_hosts()
    names = dict(zip(("near", "far"), network.ADDRESSES))
    near.names, far.names = names | {"near": "127.0.1.1"}, names | {"far": "127.0.1.1"}
    made = Security.temporary()
    (tmp_path / "cert.pem").write_text(made.tls_worker_cert)
    (tmp_path / "key.pem").write_text(made.tls_worker_key)
    cluster = {"chief": ["near:2221"], "worker": ["far:2222"], "ps": ["far:2223"]}
    serve = [sys.executable, "-m", "replicax", "server"]
    serve += ["--tls-ca-file=cert.pem", "--tls-cert=cert.pem", "--tls-key=key.pem"]
    far.start(*serve, TF_CONFIG=format_tf_config(cluster, "worker", 0))
    server = far.start(*serve, TF_CONFIG=format_tf_config(cluster, "ps", 0), JAX_PLATFORMS="cuda")
    config = format_tf_config(cluster, "chief", 0)
    status, output = near.start(sys.executable, "-c", COORDINATOR, TF_CONFIG=config).result()
    assert (status, "counted 20" in output) == (0, True), output + server.output
    before = server.output
    near.start(sys.executable, "-c", PROBE).result()
    assert server.output.removeprefix(before).count("\n") <= 1
