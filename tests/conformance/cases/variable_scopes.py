"""`get_variable` and `variable_scope`."""


def _rows_in(count):
    """A partitioner that takes its arguments only by keyword."""
    return lambda *, shape, dtype: [count] + [1] * (len(shape) - 1)


def _is_reused(d, first, *args, **options):
    found = d.attempt(d.get_variable, *args, **options)
    return found is first or found


def auto_reuse_makes_then_reuses(d):
    with d.variable_store(), d.variable_scope("model", reuse=d.AUTO_REUSE):
        first = d.get_variable("w", (2, 3))
        with d.variable_scope("inner"):
            inherits = d.get_variable("w", (1,)) is d.get_variable("w", (1,))
        return _is_reused(d, first, "w", (2, 3)), _is_reused(d, first, "w", (3, 2)), inherits


def the_current_scope(d):
    with d.variable_store():
        outside = d.get_variable_scope().name
        with d.variable_scope("a"), d.variable_scope("b") as scope:
            first = d.get_variable("w", (2,))
            seen = [outside, d.get_variable_scope().name, d.get_variable_scope() is scope]
            seen.append(_is_reused(d, first, "w", (2,)))
            with d.variable_scope(d.get_variable_scope(), reuse=True):
                seen.append(_is_reused(d, first, "w", (2,)))
            d.get_variable_scope().reuse_variables()
            return seen, _is_reused(d, first, "w", (2,)), d.attempt(d.get_variable, "v", (2,))


def a_64_bit_dtype_reuses(d):
    with d.variable_store(), d.variable_scope("model", reuse=d.AUTO_REUSE):
        wide = {name: d.get_variable(name, (2,), name) for name in ("float64", "int64")}
        narrow = d.get_variable("narrow", (2,), "float32")
        return (
            [_is_reused(d, first, name, (2,), name) for name, first in wide.items()],
            _is_reused(d, narrow, "narrow", (2,), "float64"),
        )


def keyword_only_partitioners(d):
    with d.variable_store():
        first = d.get_variable("a", (5, 2), partitioner=_rows_in(2))
        second = d.get_variable("b", (5, 2), partitioner=lambda **_: [1, 2])
        return d.shard_shapes(first), d.shard_shapes(second)


def reuse_needs_the_same_shard_count(d):
    with d.variable_store(), d.variable_scope("model", reuse=d.AUTO_REUSE):
        first = d.get_variable("w", (6, 2), partitioner=_rows_in(2))
        whole = d.get_variable("whole", (6, 2))
        return (
            [_is_reused(d, first, "w", (6, 2), partitioner=_rows_in(n)) for n in (2, 3)],
            _is_reused(d, whole, "whole", (6, 2), partitioner=_rows_in(2)),
        )
