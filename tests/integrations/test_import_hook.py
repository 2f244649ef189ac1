"""The Keras support is loaded with Keras, in either order, and never by replicax alone."""

import importlib
import importlib.util
import os
import subprocess
import sys

import pytest

from replicax.integrations.import_hook import import_with


def test_a_module_follows_its_library_in_either_order(tmp_path, monkeypatch):
    for name in ("library", "early", "late"):
        (tmp_path / f"hooked_{name}.py").write_text("import hooked_library\nready = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    try:
        import_with("hooked_library", "hooked_early")
        assert importlib.util.find_spec("hooked_library").origin.startswith(str(tmp_path))
        assert not {"hooked_library", "hooked_early"} & set(sys.modules)
        library = importlib.import_module("hooked_library")
        assert sys.modules["hooked_early"].hooked_library.ready
        assert type(library.__loader__) is type(sys.modules["hooked_early"].__loader__)
        import_with("hooked_library", "hooked_late")
        assert "hooked_late" in sys.modules
    finally:
        for name in ("library", "early", "late"):
            sys.modules.pop(f"hooked_{name}", None)


@pytest.mark.slow
def test_another_back_end_warns_in_a_scope_and_only_there():
    script = """
import sys, warnings
import replicax as rx
assert "keras" not in sys.modules
import keras
warnings.simplefilter("error")
keras.Sequential()
with rx.MirroredStrategy().scope(), warnings.catch_warnings(record=True, action="always") as caught:
    keras.Sequential()
print(caught[0].filename, caught[0].message)
"""
    environment = {**os.environ, "KERAS_BACKEND": "numpy"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.startswith("<string> This Keras model ignores MirroredStrategy")
    assert "'numpy' back end" in output and "KERAS_BACKEND=jax" in output
