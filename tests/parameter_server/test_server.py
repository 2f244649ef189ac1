import contextlib
import os
import socket
import ssl
import subprocess
import sys
import threading

import psutil
import pytest
from cluster_tools import wait_until
from distributed import Client, Security

import replicax as rx
from replicax.cli.main import main
from replicax.cluster.address import free_addresses, parse_address
from replicax.cluster.tf_config import format_tf_config


def make_spec(*jobs):
    return rx.ClusterSpec({job: [address] for job, address in zip(jobs, free_addresses(len(jobs)))})


def count_to_three(strategy):
    with strategy.scope():
        counter = rx.Variable(0)
    coordinator = rx.ClusterCoordinator(strategy)
    for _ in range(3):
        coordinator.schedule(counter.assign_add, (1,))
    coordinator.join()
    return int(counter)


def is_free(address):
    try:
        socket.create_server(parse_address(address)).close()
    except OSError:
        return False
    return True


@pytest.mark.slow
def test_two_clusters_on_the_same_ports_leave_nothing_behind():
    addresses = free_addresses(2)
    ports = [parse_address(address).port for address in addresses]
    threads, children = set(threading.enumerate()), set(psutil.Process().children(recursive=True))
    for _ in range(2):
        with rx.local_cluster(workers=1, ps=1, ports=ports) as resolver:
            strategy = rx.ParameterServerStrategy(resolver)
            assert count_to_three(strategy) == 3
            for job, port in zip(["worker", "ps"], ports):
                sockets = psutil.Process(resolver.pid(job, 0)).net_connections()
                listening = [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN]
                assert listening == [("127.0.0.1", port)]  # No dashboard.
        assert set(threading.enumerate()) <= threads
        assert set(psutil.Process().children(recursive=True)) <= children
        assert all(map(is_free, addresses))
    with pytest.raises(RuntimeError, match="closed"):
        rx.ClusterCoordinator(strategy).schedule(print)


@pytest.mark.parametrize("jobs", [("worker", "ps"), ("worker", "ps", "chief")])
def test_tasks_start_in_any_order_and_outlast_their_coordinator(jobs):
    spec, threads = make_spec(*jobs), set(threading.enumerate())
    resolver = rx.SimpleClusterResolver(spec)
    first = rx.ParameterServerStrategy(resolver)
    with rx.Server(spec, job_name="worker"), rx.Server(spec, job_name="ps", task_index=0):
        with first:
            assert count_to_three(first) == 3
        with rx.ParameterServerStrategy(resolver) as second:
            assert count_to_three(second) == 3
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert all(is_free(spec.task_address(job, 0)) for job in jobs)


def test_start_join_stop_and_target():
    spec = make_spec("worker", "ps")
    server = rx.Server(spec.as_dict(), job_name="worker", start=False)
    assert server.target == f"tcp://{spec.task_address('worker', 0)}"
    with pytest.raises(RuntimeError, match=r"start\(\)"):
        server.join()
    server.start()
    with pytest.raises(RuntimeError, match="worker 0 cannot listen.*in use"):
        rx.Server(spec, job_name="worker")
    waiter = threading.Thread(target=server.join)
    waiter.start()
    waiter.join(0.1)
    assert waiter.is_alive()
    server.stop()
    waiter.join()
    assert is_free(spec.task_address("worker", 0))


def test_a_health_probe_logs_nothing_and_does_no_harm(caplog):
    spec = make_spec("worker", "ps")
    with rx.Server(spec, "worker"), rx.Server(spec, "ps"):
        for job in spec.jobs:
            for data in b"GET /healthz HTTP/1.1\r\n\r\n", b"\x01" + bytes(20), bytes(20):
                with socket.create_connection(parse_address(spec.task_address(job, 0))) as probe:
                    probe.sendall(data)
                    with contextlib.suppress(ConnectionError):
                        while probe.recv(1000):
                            pass
        with rx.ParameterServerStrategy(rx.SimpleClusterResolver(spec)) as strategy:
            assert count_to_three(strategy) == 3
    assert not caplog.records


def test_a_server_that_never_comes_is_named():
    resolver = rx.SimpleClusterResolver(make_spec("chief", "worker", "ps"))
    strategy = rx.ParameterServerStrategy(resolver, timeout=1)
    with pytest.raises(RuntimeError, match="ps 0 at .* did not join|chief 0 at"), strategy.scope():
        rx.Variable(0)


def test_bad_clusters():
    for jobs, missing in [(("worker",), "'ps'"), (("chief", "ps"), "'worker'")]:
        with pytest.raises(ValueError, match=f"at least one {missing}"):
            rx.ParameterServerStrategy(rx.SimpleClusterResolver(make_spec(*jobs)))
    spec = make_spec("worker", "ps")
    with pytest.raises(ValueError, match="replicax server"):
        rx.ParameterServerStrategy(rx.SimpleClusterResolver(spec, task_type="worker", task_id=0))
    with pytest.raises(ValueError, match="job_name"):
        rx.Server(spec)
    with pytest.raises(ValueError, match="Task index is 3"):
        rx.Server(spec, "ps", 3)
    with pytest.raises(ValueError, match="`ps` must be at least 1"):
        rx.local_cluster(ps=0)


def test_an_address_off_loopback_needs_tls_or_a_waiver():
    spec = rx.ClusterSpec({"worker": ["127.0.0.1:2222"], "ps": ["ps.invalid:2222"]})
    with pytest.raises(ValueError, match="ps 0.*not loopback.*insecure=True"):
        rx.Server(spec, "worker", start=False)
    assert rx.Server(spec, "ps", start=False, insecure=True).target == "tcp://ps.invalid:2222"
    assert rx.Server(spec, "ps", start=False, security=Security.temporary()).target[:4] == "tls:"
    with pytest.raises(ValueError, match="Give all of"):
        rx.Server(spec, "ps", start=False, security={"cert": "task.pem"})
    with pytest.raises(ValueError, match="cannot be loaded"):
        rx.Server(spec, "ps", start=False, security={"ca_file": "none.pem", "cert": "none.pem"})


@pytest.mark.slow
def test_with_tls_only_holders_of_a_certificate_get_in(tmp_path):
    made, spec = Security.temporary(), make_spec("worker", "ps")
    (tmp_path / "cert.pem").write_text(made.tls_worker_cert)
    (tmp_path / "key.pem").write_text(made.tls_worker_key)
    files = {"ca_file": "cert.pem", "cert": "cert.pem", "key": "key.pem"}
    files = {name: tmp_path / file for name, file in files.items()}
    flags = [f"--tls-{name.replace('_', '-')}={path}" for name, path in files.items()]
    env = {**os.environ, "TF_CONFIG": format_tf_config(spec.as_dict(), "worker", 0)}
    worker = subprocess.Popen([sys.executable, "-m", "replicax", "server", *flags], env=env)
    resolver = rx.SimpleClusterResolver(spec)
    try:
        with rx.Server(spec, "ps", security=files) as server:
            with rx.ParameterServerStrategy(resolver, security=files, timeout=120) as strategy:
                assert count_to_three(strategy) == 3

            anonymous = ssl.create_default_context(cafile=files["ca_file"])
            anonymous.check_hostname = False
            anonymous.verify_flags &= ~ssl.VERIFY_X509_STRICT
            for job in spec.jobs:
                # Dask greets a peer that it accepts.
                raw = socket.create_connection(parse_address(spec.task_address(job, 0)), 60)
                with (
                    pytest.raises((ssl.SSLError, ConnectionError)),
                    anonymous.wrap_socket(raw) as s,
                ):
                    if not s.recv(1):
                        raise ConnectionError
            for security in (None, Security.temporary()):
                with pytest.raises(RuntimeError, match="ps 0 at"):
                    count_to_three(
                        rx.ParameterServerStrategy(resolver, security=security, timeout=0.5)
                    )
            with Client(server.target, security=made, set_as_default=False) as client:
                assert client.status == "running"
        worker.terminate()
        assert worker.wait(60) == 0
    finally:
        worker.kill()
        worker.wait()


def test_the_command_without_tf_config(monkeypatch, capsys):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert main(["server"]) == 1
    assert "TF_CONFIG must name" in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    for name in [
        name for name in sys.modules if name.startswith("replicax.parameter_server.engine")
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"pip install 'replicax\[ps\]'"):
        rx.Server.create_local_server()
