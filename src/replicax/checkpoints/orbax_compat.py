"""All that replicax uses of Orbax: its private API, and the details of its files.

`tests/checkpoints/test_orbax_compat.py` checks each of them against the installed Orbax.
"""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.serialization.tensorstore_utils import build_kvstore_tspec

TREE = "default"  # Where Orbax's own CheckpointManager looks for a single pytree.
TREE_FILE = f"{TREE}/_METADATA"
STEP_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
UNFINISHED_SUFFIX = ocp.utils.TMP_DIR_SUFFIX

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"


class ArrayLeaf:
    """Marks the place of an array in the pytree."""


class _ArrayLeafHandler(ocp.type_handlers.NumpyHandler):
    """Has Orbax record a leaf as a NumPy array, which any hardware can read. Writes nothing."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        return []

    def memory_size(self, values: Any) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)


def preserved(
    saved: Sequence[Any], last: int | None, every: int | None, best: int | None
) -> Sequence[bool]:
    """Which checkpoints stay, of some that have a `step` and are in the order of their saves."""
    policy = ocp.checkpoint_managers
    rules = [policy.LatestN(last), policy.CustomSteps([] if best is None else [best])]
    rules += [policy.EveryNSteps(every)] if every else []
    combined = policy.AnyPreservationPolicy(rules)
    return combined.should_preserve(saved, context=policy.PreservationContext())


def gcs_kvstore(bucket: str) -> dict[str, Any]:
    """TensorStore's spec for a bucket, with the driver that Orbax chooses for its kind."""
    return build_kvstore_tspec(f"gs://{bucket}", "any", use_ocdbt=False) | {"path": ""}


def step_file() -> bytes:
    """`STEP_FILE`, which tells Orbax's CheckpointManager how to read the pytree."""
    return json.dumps({"item_handlers": {TREE: _HANDLER}}).encode()


def tree_file(tree: object) -> bytes:
    """`TREE_FILE` for a pytree of `ArrayLeaf`s. It waits for no other host."""
    handlers = ocp.type_handlers
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_zarr3=True,
        multiprocessing_options=ocp.options.MultiprocessingOptions(jax.process_index()),
        type_handler_registry=handlers.create_type_handler_registry(
            (ArrayLeaf, _ArrayLeafHandler()),
            (jax.Array, handlers.ArrayHandler(array_metadata_store=None)),  # Or Orbax warns.
        ),
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            handler.save(epath.Path(folder), args=ocp.args.PyTreeSave(tree))
            return (epath.Path(folder) / "_METADATA").read_bytes()
    finally:
        handler.close()


def array_spec(kvstore: dict[str, Any]) -> dict[str, Any]:
    """The TensorStore spec of an array that Orbax can read."""
    return {
        "driver": "zarr3",
        "kvstore": kvstore,
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
        # With these two, a file that is missing never reads as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
