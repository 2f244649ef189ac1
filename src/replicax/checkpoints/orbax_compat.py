"""All that replicax uses of Orbax: its private API, and the details of its files.

`tests/checkpoints/test_orbax_compat.py` checks each of them against the installed Orbax.
"""

import json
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


def commits_by_rename(directory: epath.Path) -> bool:
    """False for object stores, which cannot rename a folder. There `COMMIT_FILE` completes one."""
    kind = ocp.path.atomicity_defaults.get_default_temporary_path_class(directory)
    return kind is ocp.path.atomicity.AtomicRenameTemporaryPath


def write_step_file(step_folder: epath.Path) -> None:
    """Tells Orbax's CheckpointManager how to read the pytree."""
    (step_folder / STEP_FILE).write_text(json.dumps({"item_handlers": {TREE: _HANDLER}}))


def write_structure(folder: epath.Path, tree: object) -> None:
    """Writes the structure of a pytree of `ArrayLeaf`s, without waiting for other hosts."""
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
        handler.save(folder, args=ocp.args.PyTreeSave(tree))
    finally:
        handler.close()


def array_spec(folder: epath.Path, name: str) -> dict[str, Any]:
    """The TensorStore spec of the array `name`, where Orbax looks for it."""
    return {
        "driver": "zarr3",
        "kvstore": build_kvstore_tspec(folder.as_posix(), name, use_ocdbt=False),
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
        # With these two, a file that is missing never reads as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
