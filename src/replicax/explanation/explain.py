"""`rx.explain`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from replicax.core.mesh import outside_user_mesh
from replicax.core.named_mesh import AxisSizes
from replicax.explanation.arguments import program_on
from replicax.explanation.flops import count_flops
from replicax.explanation.hlo import HloModule
from replicax.explanation.report import Report
from replicax.explanation.traffic import collectives_of, compiled_collectives
from replicax.strategies.base import Strategy
from replicax.strategies.jit_loops import jit_step_of
from replicax.tracing.cache import function_name
from replicax.tracing.program import Program
from replicax.training.optimizer.backend import UpdateBackendFactory


@outside_user_mesh
def explain(
    strategy: Strategy,
    fn: Callable[..., Any],
    *args: Any,
    topology: str | None = None,
    mesh: AxisSizes | None = None,
) -> Report:
    """Compiles `fn(*args)` without running it, and reports what the compiler has made.

    Args:
        strategy: A synchronous strategy.
        fn: The step.
        *args: Its arguments. They and the Variables may be `jax.ShapeDtypeStruct`s, so that nothing
            is allocated; such an argument has the shape that one replica sees.
        topology: A TPU pod such as "v5e:16x16", which you need not have. The Variables are laid out
            for the pod, and each replica's arguments keep their shapes.
        mesh: Other sizes for the mesh's axes, such as `{"data": -1, "model": 8}`, to compare
            layouts. By default the replicas take the pod's devices that the other axes leave.

    Returns:
        The memory, the arithmetic and the collectives on each device.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> def step(x):
    ...     return rx.get_replica_context().all_reduce("sum", x)
    >>> (collective,) = rx.explain(strategy, step, jnp.ones(100)).collectives
    >>> collective.kind, collective.bytes
    ('all-reduce', 400)
    """
    from replicax.explanation import pods

    if not isinstance(strategy, Strategy):
        raise TypeError(f"`explain` takes a strategy and then the step, but got {strategy!r:.80}.")
    strategy._require_cross_replica("explain")
    if isinstance(strategy, UpdateBackendFactory):
        raise TypeError(
            f"`explain` is for synchronous strategies, but got {strategy!r}. A worker runs the "
            "step as `rx.OneDeviceStrategy` does, so explain it under that."
        )
    pod, device = None, strategy.extended.worker_devices[0]  # A host can ask only its own.
    if topology is not None or mesh is not None:
        pod = pods.replicas_for(topology, mesh, strategy._replicas)
        device = device if topology is None else pod.grid.flat[0]
    program = program_on(pod, strategy, fn, args)
    name = function_name(fn if (step := jit_step_of(fn)) is None else step.fn)
    return _report(name, program, pods.capacity_bytes(device, topology is None))


def _bytes_per_device(types: Any) -> int:
    shapes = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(types))
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)


def _report(name: str, program: Program, capacity: int | None) -> Report:
    replicas, notes = program.replicas, []
    written, read, inputs = program.input_types()
    traced = program.traced()
    try:
        compiled = traced.lower().compile()
        memory: Any = compiled.memory_analysis()
        temporaries = memory.temp_size_in_bytes
        outputs = max(memory.output_size_in_bytes - memory.alias_size_in_bytes, 0)
        held = memory.argument_size_in_bytes  # With the device's padding.
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        temporaries, outputs, held, flops = None, 0, 0, None
        notes.append(f"The compiler says: {str(error).splitlines()[0]}")
        collectives = collectives_of(traced.jaxpr, replicas)
        notes.append("So only the step's own collectives are listed, and none of the compiler's.")
    else:
        module = HloModule(compiled.as_text() or "")
        collectives, (flops, left_out) = compiled_collectives(module, replicas), count_flops(module)
        if left_out:
            notes.append(f"The FLOPs leave out the kernels {left_out}.")
    input_bytes, devices = _bytes_per_device(inputs), list(replicas.grid.flat)
    report = Report(
        step=name,
        device_kind=devices[0].device_kind,
        num_devices=len(devices),
        num_hosts=len({device.process_index for device in devices}),
        num_replicas=replicas.size,
        variable_bytes=max(_bytes_per_device((written, read)), held - input_bytes),
        input_bytes=input_bytes,
        output_bytes=outputs,
        temporary_bytes=temporaries,
        capacity_bytes=capacity,
        collectives=collectives,
        flops=flops,
        mesh_shape=dict(replicas.mesh.shape),
        notes=tuple(notes),
    )
    if report.fits is False and program.memory_advice:
        return dataclasses.replace(report, notes=(*notes, program.memory_advice))
    return report
