"""What `orbax_compat` assumes of Orbax holds for the installed version."""

import inspect
import json
import re

import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from etils import epath
from pages import ROOT

from replicax.checkpoints import orbax_compat

TREE = {"layer": {"w": np.arange(6, dtype="f4").reshape(2, 3)}}
SOURCES = {path.name: path.read_text() for path in (ROOT / "src/replicax/checkpoints").glob("*.py")}


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """The folder of a step that Orbax wrote by itself."""
    directory = epath.Path(tmp_path_factory.mktemp("orbax"))
    with ocp.CheckpointManager(directory) as manager:
        manager.save(1, args=ocp.args.StandardSave(TREE))
    return directory / "1"


def test_no_function_that_orbax_calls_deprecated_is_used():
    _, listed, _ = re.split("OF DEPRECATED FUNCTIONS", inspect.getsource(ocp.type_handlers))
    deprecated = set(re.findall(r"^from .* (\w+)$", listed, re.MULTILINE))
    assert "get_json_tspec_read" in deprecated
    assert not deprecated & set(re.findall(r"\w+", "".join(SOURCES.values())))


def test_only_the_shim_imports_orbax():
    imports = re.compile(r"^\s*(from|import) orbax\b", re.MULTILINE)
    found = [path.name for path in (ROOT / "src").rglob("*.py") if imports.search(path.read_text())]
    assert found == ["orbax_compat.py"]


def test_orbax_gives_its_files_the_same_names(step):
    for name in orbax_compat.TREE_FILE, orbax_compat.STEP_FILE, orbax_compat.COMMIT_FILE:
        assert (step / name).exists(), name


def test_the_step_file_names_the_handler_as_orbax_does(step, tmp_path):
    (tmp_path / orbax_compat.STEP_FILE).write_bytes(orbax_compat.step_file())
    ours, theirs = (json.loads((x / orbax_compat.STEP_FILE).read_text()) for x in (tmp_path, step))
    assert ours["item_handlers"] == theirs["item_handlers"]


def test_orbax_does_not_list_an_unfinished_step(tmp_path):
    for name in "1", f"2{orbax_compat.UNFINISHED_SUFFIX}-0123abcd", "3.replicax-0123abcd":
        (tmp_path / name).mkdir()
        (tmp_path / name / orbax_compat.COMMIT_FILE).touch()
    assert ocp.utils.checkpoint_steps(tmp_path) == [1]


def test_orbax_reads_an_array_that_is_written_after_the_structure(tmp_path):
    folder, w = epath.Path(tmp_path), TREE["layer"]["w"]
    tree = {"layer": {"w": orbax_compat.ArrayLeaf()}}
    (folder / "_METADATA").write_bytes(orbax_compat.tree_file(tree))
    spec = orbax_compat.array_spec({"driver": "file", "path": f"{folder}/layer.w/"})
    store = ts.open(spec, create=True, shape=w.shape, dtype=w.dtype).result()
    with pytest.raises(ValueError, match="NOT_FOUND"):
        store.read().result()
    ts.open(spec).result().write(w).result()
    restored = ocp.PyTreeCheckpointHandler().restore(folder)
    np.testing.assert_array_equal(restored["layer"]["w"], w, strict=True)
