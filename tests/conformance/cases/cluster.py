"""ClusterSpec and resolvers. Addresses are only ever strings."""

import json
import os

JOBS = {"worker": ["w0.invalid:1", "w1.invalid:2"], "ps": ["p0.invalid:3"]}


def _slurm(rank, tasks, nodes, tasks_per_node):
    os.environ.update(
        SLURM_PROCID=str(rank),
        SLURM_STEP_NUM_TASKS=str(tasks),
        SLURM_STEP_NODELIST=nodes,
        SLURM_STEP_TASKS_PER_NODE=tasks_per_node,
    )


def _simple(d, jobs, **options):
    return d.SimpleClusterResolver(d.ClusterSpec(jobs), **options)


def dense_spec(d):
    spec = d.ClusterSpec(JOBS)
    return (
        spec.jobs,
        spec.as_dict(),
        spec.num_tasks("worker"),
        spec.task_indices("worker"),
        spec.job_tasks("ps"),
        spec.task_address("worker", 1),
        repr(spec),
    )


def sparse_spec(d):
    spec = d.ClusterSpec({"worker": {3: "d.invalid:1", 1: "b.invalid:1"}})
    return (
        spec.as_dict(),
        spec.num_tasks("worker"),
        spec.task_indices("worker"),
        spec.job_tasks("worker"),
    )


def spec_equality_and_truth(d):
    spec = d.ClusterSpec({"worker": ["a.invalid:1"]})
    return [
        spec == d.ClusterSpec({"worker": {0: "a.invalid:1"}}),
        spec == d.ClusterSpec(spec),
        spec != d.ClusterSpec({"ps": ["a.invalid:1"]}),
        bool(spec),
        bool(d.ClusterSpec({})),
    ]


def spec_lookup_errors(d):
    spec = d.ClusterSpec(JOBS)
    return [
        d.attempt(spec.num_tasks, "chief"),
        d.attempt(spec.job_tasks, "chief"),
        d.attempt(spec.task_indices, "chief"),
        d.attempt(spec.task_address, "ps", 1),
    ]


def spec_type_errors(d):
    return [
        d.attempt(d.ClusterSpec, bad)
        for bad in (["a.invalid:1"], {"worker": "a.invalid:1"}, {"worker": [7]})
    ]


def cluster_def_bytes(d):
    return d.cluster_def_hex(d.ClusterSpec({"worker": ["w0.invalid:1"], "ps": ["p0.invalid:3"]}))


def cluster_def_bytes_of_a_job_with_three_tasks(d):
    """Protobuf runtimes order map entries differently, so the 17-byte entries are sorted."""
    spec = d.ClusterSpec({"ps": ["a.invalid:1", "b.invalid:2", "c.invalid:3"]})
    data = bytes.fromhex(d.cluster_def_hex(spec))
    return data[:6].hex(), sorted(data[i : i + 17].hex() for i in range(6, len(data), 17))


def cluster_def_round_trip(d):
    spec = d.ClusterSpec({"worker": {5: "f.invalid:1"}, "chief": ["c.invalid:1"]})
    again = d.ClusterSpec(spec.as_cluster_def())
    return d.cluster_def_hex(spec), again == spec, again.as_dict()


def simple_resolver(d):
    r = _simple(
        d,
        JOBS,
        master="m.invalid:9",
        task_type="worker",
        task_id=1,
        rpc_layer="grpc",
        environment="test",
        num_accelerators={"GPU": 2},
    )
    return (
        r.cluster_spec().as_dict(),
        r.task_type,
        r.task_id,
        r.environment,
        r.num_accelerators(),
        r.master(),
        r.master("ps", 0),
        d.attempt(d.SimpleClusterResolver, JOBS),
    )


def union_resolver_appends_dense_jobs(d):
    r = d.UnionResolver(
        _simple(d, JOBS, task_type="ps", task_id=0),
        _simple(d, {"worker": ["x.invalid:4"]}, task_type="worker", task_id=1),
    )
    return r.cluster_spec().as_dict(), r.task_type, r.task_id, r.master("worker", 2)


def tf_config_resolver(d):
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": JOBS, "task": {"type": "worker", "index": 1}, "rpc_layer": "grpc"}
    )
    r = d.TFConfigClusterResolver()
    return (
        r.cluster_spec().as_dict(),
        r.task_type,
        r.task_id,
        r.rpc_layer,
        r.master(),
        r.master("ps", 0),
    )


def tf_config_unset(d):
    r = d.TFConfigClusterResolver()
    return r.cluster_spec().as_dict(), r.task_type, r.task_id, r.rpc_layer, r.master()


def tf_config_arguments_override(d):
    os.environ["TF_CONFIG"] = json.dumps({"cluster": JOBS, "task": {"type": "worker", "index": 1}})
    r = d.TFConfigClusterResolver(task_type="ps", task_id=0)
    return r.task_type, r.task_id, r.master()


def slurm_resolver(d):
    _slurm(3, 4, "node[01-02]", "2(x2)")
    r = d.SlurmClusterResolver(gpus_per_node=4)
    return (
        r.cluster_spec().as_dict(),
        r.get_task_info(),
        r.master(),
        r.num_accelerators(),
        os.environ["CUDA_VISIBLE_DEVICES"],
    )


def slurm_jobs_take_ranks_in_name_order(d):
    _slurm(1, 3, "a,b,c", "1(x3)")
    r = d.SlurmClusterResolver(
        jobs={"worker": 2, "ps": 1}, port_base=7000, gpus_per_node=1, auto_set_gpu=False
    )
    return r.cluster_spec().as_dict(), r.task_type, r.task_id


def slurm_errors(d):
    outside_slurm = d.attempt(d.SlurmClusterResolver, gpus_per_node=1)
    _slurm(0, 2, "n1", "2")
    return [
        outside_slurm,
        d.attempt(d.SlurmClusterResolver, jobs={"worker": 3}, gpus_per_node=2),
        d.attempt(d.SlurmClusterResolver, gpus_per_node=2, gpus_per_task=2),
    ]


def tf_config_task_type_is_text(d):
    task = {"type": 1, "index": "0"}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"1": ["a:1", "b:1"]}, "task": task})
    r = d.TFConfigClusterResolver()
    return r.task_type, r.task_id, r.master()


def union_index_clash_is_a_key_error(d):
    parts = [d.SimpleClusterResolver(d.ClusterSpec({"worker": {3: x}})) for x in ("a:1", "b:1")]
    return isinstance(d.attempt(d.UnionResolver(*parts).cluster_spec).error, KeyError)
