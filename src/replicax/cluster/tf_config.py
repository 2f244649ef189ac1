"""The `TF_CONFIG` environment variable, as Kubeflow, Vertex AI and people write it."""

import difflib
import json
import os
from typing import Any, NamedTuple

from replicax.cluster.address import parse_address
from replicax.cluster.resolvers import ClusterResolver, Overridable
from replicax.cluster.spec import ClusterSpec, parse_task_index

EVALUATOR = "evaluator"

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class _TFConfig(NamedTuple):
    cluster: ClusterSpec
    task_type: str | None
    task_id: int | None
    rpc_layer: str | None
    session_master: str | None


class TFConfigClusterResolver(ClusterResolver):
    """Reads the cluster and this task from `TF_CONFIG`, anew on every use.

    Without the variable the cluster is empty. `master()` is `""` in a cluster of one task or none.

    Args:
        task_type: This process's job, in place of the one in `TF_CONFIG`.
        task_id: Its index in that job, likewise.
        rpc_layer: The scheme in `master()`, likewise.
        environment: A label, as in TensorFlow.

    >>> import os, unittest.mock
    >>> text = '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}'
    >>> with unittest.mock.patch.dict(os.environ, TF_CONFIG=text):
    ...     TFConfigClusterResolver().master()
    'b:1'
    """

    def __init__(
        self,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
        environment: str | None = None,
    ) -> None:
        self.task_type = task_type
        self.task_id = None if task_id is None else parse_task_index(task_id)
        self.rpc_layer = rpc_layer
        self.environment = environment
        self.cluster_spec()  # Reports a bad TF_CONFIG here, not at some later use.

    task_type: Any = Overridable(lambda self: _read().task_type)
    task_id: Any = Overridable(lambda self: _read().task_id)
    rpc_layer: Any = Overridable(lambda self: _read().rpc_layer)

    def cluster_spec(self) -> ClusterSpec:
        cluster, task_type, task_id = _read().cluster, self.task_type, self.task_id
        # Kubeflow leaves the evaluator out of the cluster.
        if cluster and task_type not in (None, EVALUATOR) and task_id is not None:
            try:
                cluster.task_address(str(task_type), task_id)
            except ValueError as error:
                raise ValueError(
                    f"The task {task_type} {task_id} is outside the cluster of TF_CONFIG. {error}"
                ) from None
        return cluster

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        config = _read()
        if config.session_master is not None:
            return config.session_master
        jobs = config.cluster.jobs
        unlisted = (task_type or self.task_type) == EVALUATOR and EVALUATOR not in jobs
        if unlisted or sum(map(config.cluster.num_tasks, jobs)) <= 1:
            return ""
        return super().master(task_type, task_id, rpc_layer)


def format_tf_config(cluster: dict[str, list[str]], task_type: str, task_id: int) -> str:
    """The `TF_CONFIG` of one task."""
    return json.dumps({"cluster": cluster, "task": {"type": task_type, "index": task_id}})


def _read() -> _TFConfig:
    text = os.environ.get("TF_CONFIG", "").strip().lstrip("\ufeff").strip()
    try:
        fields = json.loads(text or "{}", strict=False, object_pairs_hook=_fields)
        return _interpret(fields)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"TF_CONFIG is not JSON ({error}): {_shorten(text, error.pos)!r}. Write it with "
            f"double quotes, like {_EXAMPLE}"
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"TF_CONFIG is not valid. {error}") from None


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key.strip(), value) != value:
            raise ValueError(f"It has the key {key!r} twice; keep one.")
    return fields


def _interpret(fields: object) -> _TFConfig:
    if not isinstance(fields, dict):
        raise ValueError(f"It must be a JSON object like {_EXAMPLE}, but is {fields!r}.")
    task = fields.get("task") or {}
    if not isinstance(task, dict):
        raise ValueError(f'"task" must be like {{"type": "worker", "index": 0}}, not {task!r}.')
    _refuse_misspelling(fields, "cluster", "task")
    _refuse_misspelling(task, "type", "index")
    cluster = ClusterSpec(fields.get("cluster") or {})
    for job in cluster.jobs:
        for index in cluster.task_indices(job):
            parse_address(cluster.task_address(job, index))
    task_type, task_id = task.get("type"), task.get("index")
    if type(task_type) is int:
        task_type = str(task_type)  # Job names are JSON keys, so a numbered job's is text.
    if not isinstance(task_type, str | None):
        raise ValueError(f'The task type must be a job name such as "worker", not {task_type!r}.')
    return _TFConfig(
        cluster,
        task_type and task_type.strip(),
        None if task_id is None else parse_task_index(task_id),
        fields.get("rpc_layer"),
        fields.get("session_master"),
    )


def _refuse_misspelling(fields: dict[str, Any], *keys: str) -> None:
    """Other keys are allowed, but a misspelt "cluster" would let every host train alone."""
    for key in keys:
        for found in fields if key not in fields else ():
            if difflib.get_close_matches(found.lower(), [key], cutoff=0.75):
                raise ValueError(f"It has the key {found!r} but no {key!r}. Rename it.")


def _shorten(text: str, position: int) -> str:
    start = max(position - 150, 0)
    return "..." * bool(start) + text[start : position + 150] + "..." * (position + 150 < len(text))
