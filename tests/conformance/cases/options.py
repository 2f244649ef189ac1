"""The classes with which scripts configure collectives and `run`."""


def communication_options(d):
    kinds = d.CommunicationImplementation
    made = [
        d.CommunicationOptions(),
        d.CommunicationOptions(64, 2.5, kinds.RING),
        d.CommunicationOptions(implementation="nccl"),
    ]
    return (
        {member.name: member.value for member in kinds},
        [[x.bytes_per_pack, x.timeout_seconds, x.implementation.name] for x in made],
        d.attempt(d.CommunicationOptions, bytes_per_pack=-1),
        d.attempt(d.CommunicationOptions, implementation="carrier pigeon"),
    )


def options_change_no_result(d):
    s = d.MirroredStrategy(d.devices(2), d.ReductionToOneDevice(reduce_to_device="CPU:0"))
    options = d.RunOptions(experimental_enable_dynamic_batch_size=False)

    def step(x):
        return d.get_replica_context().all_reduce("SUM", x, d.CommunicationOptions(8))

    default = d.RunOptions()
    return (
        d.local(s, s.run(step, (d.per_replica(s, [1.0, 2.0]),), options=options)),
        options.experimental_enable_dynamic_batch_size,
        default.experimental_enable_dynamic_batch_size,
        default.experimental_bucketizing_dynamic_shape,
        default.experimental_xla_options,
    )


def cross_device_ops_classes(d):
    kinds = (d.NcclAllReduce, d.HierarchicalCopyAllReduce)
    return (
        [isinstance(cls(), d.CrossDeviceOps) for cls in (*kinds, d.ReductionToOneDevice)],
        [d.MirroredStrategy(d.devices(2), cls(num_packs=0)).num_replicas_in_sync for cls in kinds],
        [d.attempt(cls, num_packs=-1) for cls in kinds],
    )


def cross_device_ops_methods(d):
    s, ops = d.mirrored(3), d.ReductionToOneDevice()
    x = d.per_replica(s, [1.0, 2.0, 6.0])
    return (
        d.local(s, ops.reduce(d.ReduceOp.MEAN, x, x)),
        [d.local(s, y) for y in ops.batch_reduce(d.ReduceOp.SUM, [(x, x), (x, "CPU:0")])],
        d.local(s, ops.broadcast(d.constant(4.0), x)),
    )


def distributed_values(d):
    s = d.mirrored(2)
    x = d.per_replica(s, [1.0, 2.0])
    with s.scope():
        mirrored = s.extended.reduce_to("SUM", x, x)
    values = (x, mirrored, s.reduce("SUM", x, axis=None), 1.0)
    return [isinstance(value, d.DistributedValues) for value in values]
