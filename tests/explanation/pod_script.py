"""Explains small steps for a pod. It is a process of its own, since it loads libtpu."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import replicax as rx


def trainer(strategy, params):
    with strategy.scope():
        w = rx.Variable(params)
        optimizer = rx.Optimizer(optax.adam(0.1), w, shard_state=False)

    def step(x):
        def loss(p):
            return rx.compute_average_loss(jnp.tanh(x @ p["w"] + p["b"]).sum(axis=1))

        optimizer.apply_gradients(jax.grad(loss)(w.value))

    return w, step


def summary(strategy, step, x, topology="v5e:16x16"):
    report = rx.explain(strategy, step, x, topology=topology)
    return {
        "hosts": [report.num_devices, report.num_hosts],
        "replicas": report.num_replicas,
        "variables": report.variable_bytes,
        "kinds": sorted({collective.kind for collective in report.collectives}),
        "fits": report.fits,
        "flops": report.flops,
    }


def scanned_on_a_model_axis():
    rules = rx.RulePartitioner({"w": jax.P(None, "model")})
    strategy = rx.MirroredStrategy(mesh={"data": -1, "model": 1}, variable_partitioner=rules)
    params = strategy.place({"w": jax.ShapeDtypeStruct((5, 1024, 1024), jnp.float32)})

    @strategy.jit
    def step(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["w"])[0].sum()

    rows, mesh = jax.ShapeDtypeStruct((8, 1024), jnp.float32), {"data": -1, "model": 4}
    report = rx.explain(strategy, step, params, rows, topology="v5e:2x2", mesh=mesh)
    largest = report.collectives[0]
    return {"flops": report.flops, "calls": largest.count, "axes": largest.axes}


def slices_of_a_mesh():
    from jax.experimental import topologies

    chips = topologies.get_topology_desc("v5e:2x4", "tpu", num_slices=2).devices
    mesh = rx.TPUStrategy(devices=chips[::-1], mesh={"data": -1, "model": 4}).mesh
    return [[chip.slice_index for chip in replica] for replica in mesh.devices]


def main():
    rx.set_cpu_device_count(4)
    found, params = {}, {"w": np.zeros((1024, 1024)), "b": np.zeros(1024)}
    strategies = {
        "mirrored": rx.MirroredStrategy(),
        "own mesh": rx.MirroredStrategy(mesh=jax.make_mesh((2, 2), ("d", "m")), axis_name="d"),
        "sharded": rx.MirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner()),
    }
    for name, strategy in strategies.items():
        w, step = trainer(strategy, params)
        (x,) = strategy.distribute_dataset([np.ones((32, 1024))])
        found[name] = summary(strategy, step, x)
    strategy.run(step, (x,))
    found["still runs"] = bool(np.allclose(w.numpy()["b"], -0.1, atol=1e-4))

    shapes = {"w": (1024, 2**21), "b": (2**21,)}
    abstract = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    _w, step = trainer(rx.get_strategy(), abstract)
    found["too large"] = summary(rx.get_strategy(), step, np.ones((8, 1024)), "v5e:2x2")
    found |= {"scanned": scanned_on_a_model_axis(), "slices": slices_of_a_mesh()}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
