"""What `core.pickling` assumes of cloudpickle's internals, and what it adds to them."""

import dataclasses
import io
import pickle
import types

import cloudpickle
import jax

from replicax.core import pickling


def test_cloudpickle_reduces_a_local_class_to_an_empty_class_and_a_filler():
    class Local(dict):
        answer = 42

    make, args, state, items, pairs, fill = cloudpickle.Pickler(io.BytesIO()).reducer_override(
        Local
    )
    metaclass, name, bases, namespace, identity, extra = args
    assert (metaclass, name, bases, items, pairs) == (type, "Local", (dict,), None, None)
    assert make(*args) is Local  # The identity finds a class that this process already has.
    copy = make(metaclass, name, bases, namespace, f"another {identity}", extra)
    assert not hasattr(copy, "answer")
    fill(copy, state)
    assert copy.answer == 42


def test_code_keeps_the_name_of_its_file():
    assert types.CodeType in pickling.CodePickler(io.BytesIO()).dispatch_table
    copy = pickle.loads(pickling.pickle_code(lambda: 7))
    assert (copy(), copy.__code__.co_filename) == (7, __file__)


def test_a_sentinel_keeps_its_identity():
    assert pickle.loads(pickling.pickle_code(dataclasses.MISSING)) is dataclasses.MISSING


def test_a_copy_of_a_pytree_class_is_a_pytree_and_the_original_is_left_alone(monkeypatch):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Point:
        x: int

        def double(self):
            return 2 * self.x

    data, method = pickling.pickle_code(Point(3)), Point.double
    assert type(pickle.loads(data)) is Point
    assert Point.double is method

    # Another process has seen none of these classes.
    monkeypatch.setattr(pickling, "_classes", {})
    monkeypatch.setattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {})
    copy = pickle.loads(data)
    assert type(copy) is not Point
    assert (jax.tree.leaves(copy), copy.double()) == ([3], 6)
