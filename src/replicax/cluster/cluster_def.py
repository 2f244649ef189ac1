"""TensorFlow's `ClusterDef` protobuf message, built without TensorFlow."""

import functools
from typing import Any

MESSAGE_NAME = "tensorflow.ClusterDef"


def is_cluster_def(value: object) -> bool:
    """True for our message and for TensorFlow's own."""
    return getattr(getattr(value, "DESCRIPTOR", None), "full_name", None) == MESSAGE_NAME


@functools.cache
def cluster_def_class() -> Any:
    """The message class, in a pool of its own so that it cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="replicax/cluster.proto", package="tensorflow", syntax="proto3"
    )
    job = file.message_type.add(name="JobDef")
    entry = job.nested_type.add(name="TasksEntry")
    entry.options.map_entry = True
    cluster = file.message_type.add(name="ClusterDef")

    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    entry.field.add(name="key", number=1, label=one, type=field.TYPE_INT32)
    entry.field.add(name="value", number=2, label=one, type=field.TYPE_STRING)
    job.field.add(name="name", number=1, label=one, type=field.TYPE_STRING)
    job.field.add(name="tasks", number=2, label=many, type_name=".tensorflow.JobDef.TasksEntry")
    cluster.field.add(name="job", number=1, label=many, type_name=".tensorflow.JobDef")

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(MESSAGE_NAME))
