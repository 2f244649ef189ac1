"""How processes find their job, and what `auto_strategy` and `replicax doctor` make of it."""

import json
import logging
import socket

import jax
import pytest

import replicax as rx
from replicax.cli.main import main
from replicax.cluster.address import free_addresses


@pytest.mark.slow
def test_a_master_two_workers_and_an_evaluator(start_tasks):
    script = """
    from replicax.cli.main import main
    main(["doctor"])
    print("chief", rx.auto_strategy().extended.should_checkpoint)
    """
    counts = {"worker": 2, "master": 1, "evaluator": 1}
    results = start_tasks(script, counts).results()
    assert [status for status, _ in results] == [0] * 4, results
    *trainers, evaluator = (output for _, output in results)
    for output, is_chief in zip(trainers, (False, False, True)):
        assert "MultiWorkerMirroredStrategy, because TF_CONFIG has 3 tasks" in output
        assert "3 x cpu in 3 processes" in output
        assert "ok, sum 6 on 3 replica" in output
        assert f"chief {is_chief}" in output
    assert "ok, sum 1 on 1 replica" in evaluator


@pytest.mark.parametrize("started_by", ["slurm", "jax"])
@pytest.mark.slow
def test_a_job_without_tf_config(start_tasks, started_by):
    script = f"""
    chief = resolver.cluster_spec().task_address("worker", 0)
    del os.environ["TF_CONFIG"]
    if "{started_by}" == "jax":
        jax.distributed.initialize(
            chief, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=chief
        )
        from replicax.core.jax_compat import bind_cpu_collectives
        bind_cpu_collectives("127.0.0.1")
        print("sum", rx.collective_ops.all_reduce(1, 2, 1, 1))
        strategy = rx.auto_strategy()
    else:
        os.environ.update(
            SLURM_JOB_ID="7", SLURM_STEP_NUM_TASKS="2", SLURM_PROCID=str(index),
            SLURM_STEP_NODELIST="localhost", SLURM_STEP_TASKS_PER_NODE="2",
        )
        resolver = rx.SlurmClusterResolver(port_base={two_free_ports()})
        strategy = rx.MultiWorkerMirroredStrategy(resolver)
        print("sum", strategy.reduce("sum", strategy.run(lambda: 1), axis=None))
    print(strategy)
    """
    for status, output in start_tasks(script, {"worker": 2}).results():
        assert status == 0, output
        assert "sum 2" in output
        assert "MultiWorkerMirroredStrategy(2 replicas on CPU)" in output


@pytest.mark.slow
def test_hosts_with_different_device_counts_start_from_the_chiefs_bits(start_tasks):
    script = """
    rx.set_cpu_device_count(2 - index)
    strategy = rx.MultiWorkerMirroredStrategy()
    chiefs = -np.arange(5_000_000, dtype=np.float32)  # Starts with -0.0, and takes two messages.
    with strategy.scope():
        table = rx.Variable(chiefs + 1 if index else chiefs)
    print(strategy.num_replicas_in_sync, table.numpy().tobytes() == chiefs.tobytes())
    """
    for status, output in start_tasks(script, {"worker": 2}).results():
        assert (status, output.splitlines()[-1]) == (0, "3 True"), output


@pytest.mark.slow
def test_hosts_pass_by_the_sites_http_proxy(start_tasks):
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # It forwards nothing.
        script = f"""
        os.environ.update(http_proxy="http://127.0.0.1:{proxy.getsockname()[1]}", no_proxy="")
        print(rx.MultiWorkerMirroredStrategy(), "no_grpc_proxy" in os.environ)
        """
        for status, output in start_tasks(script, {"worker": 2}).results():
            assert (status, "(2 replicas on CPU) False" in output) == (0, True), output


def two_free_ports():
    """The first of two in a row."""
    while True:
        port = int(free_addresses(1)[0].rpartition(":")[2])
        try:
            socket.create_server(("127.0.0.1", port + 1)).close()
        except (OSError, OverflowError):
            continue
        return port


@pytest.mark.slow
def test_a_port_in_use_raises_at_once(start_tasks):
    script = """
    import socket
    port = int(resolver.cluster_spec().task_address("worker", 0).rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)):
        rx.MultiWorkerMirroredStrategy()
    """
    tasks = start_tasks(script, {"worker": 2}, [("worker", 0)])
    assert f"{tasks.cluster['worker'][0]} is already in use" in tasks.result(0)[1]


def test_a_strategy_made_after_jax_has_started_says_what_to_move(monkeypatch):
    jax.devices()
    config = {"cluster": {"worker": free_addresses(2)}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(RuntimeError, match="Move the line that makes the strategy"):
        rx.MultiWorkerMirroredStrategy()


def test_with_no_cluster_it_spans_this_host(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert rx.MultiWorkerMirroredStrategy().num_replicas_in_sync == 8
    with caplog.at_level(logging.INFO, "replicax"):
        strategy = rx.auto_strategy(variable_partitioner=rx.FixedShardsPartitioner(2))
    assert type(strategy) is rx.MirroredStrategy
    assert "MirroredStrategy, because there is no cluster" in caplog.text
    with strategy.scope():
        assert len(rx.Variable([1, 2, 3]).shards) == 2


@pytest.mark.slow
def test_doctor_on_one_device(start_tasks):
    script = """
    del os.environ["TF_CONFIG"]
    from replicax.cli.main import main
    sys.exit(main(["doctor"]))
    """
    status, output = start_tasks(script, {"worker": 1}).result(0)
    assert status == 0, output
    assert "OneDeviceStrategy" in output
    assert "all-reduce: ok" in output


def test_doctor_with_parameter_servers_and_with_a_bad_tf_config(monkeypatch, capsys):
    cluster = dict(zip(("chief", "worker", "ps"), ([each] for each in free_addresses(3))))
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster}))
    assert main(["doctor"]) == 0
    assert "ParameterServerStrategy, because" in capsys.readouterr().out
    monkeypatch.setenv("TF_CONFIG", "{'cluster': 1}")
    assert main(["doctor"]) == 1
    assert "TF_CONFIG is not JSON" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "shown"),
    [
        ({"cluster_resolver": {"worker": []}}, TypeError, "no resolver"),
        ({"communication_options": "mpi"}, ValueError, "'mpi'"),
        ({"stuck_timeout": 0}, ValueError, "stuck_timeout must be"),
        ({"mesh": (2, 4)}, TypeError, "jax.sharding.Mesh"),
        ({"axis_name": ("a", "b")}, ValueError, "needs a `mesh`"),
    ],
)
def test_bad_options(options, error, shown):
    with pytest.raises(error, match=shown):
        rx.MultiWorkerMirroredStrategy(**options)


def test_tpu_strategy_says_what_is_missing():
    with pytest.raises(RuntimeError, match=r"(?s)no TPU.*JAX_PLATFORMS=cpu.*auto_strategy"):
        rx.TPUStrategy()
    with pytest.raises(RuntimeError, match="got CPU devices"):
        rx.TPUStrategy(devices=jax.devices())
    with pytest.raises(ValueError, match="mesh="):
        rx.TPUStrategy(experimental_device_assignment=object())
