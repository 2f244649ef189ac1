"""Names that are imported on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import replicax as rx


def _in_new_process(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.slow
def test_importing_leaves_out_what_one_machine_does_not_need():
    _in_new_process(
        "import sys, replicax as rx\n"
        "packages = {name.split('.')[1] for name in sys.modules if name.startswith('replicax.')}\n"
        "assert not packages & {'cluster', 'parameter_server', 'explanation'}, packages\n"
        "assert 'ClusterSpec' in dir(rx)\n"
        "from replicax import *\n"
        "assert ClusterSpec is rx.ClusterSpec and compat.StrategyV1 and Variable\n"
    )


def test_type_checkers_see_the_same_names():
    nodes = ast.walk(ast.parse(Path(rx.__file__).read_text()))
    imported = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    public = {name for name in rx.__all__ if not name.startswith("experimental_")}
    assert {name for name in imported if not name.startswith("_")} == public


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Mirror'"):
        _ = rx.Mirror
