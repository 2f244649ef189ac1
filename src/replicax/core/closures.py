"""Finds the objects that a function refers to by name."""

import dis
import functools
import types
from collections.abc import Callable, Iterator


def named_values(fn: types.FunctionType) -> Iterator[tuple[object, Callable[[], object]]]:
    """The value of each global and closure variable of `fn`, and how to look it up again."""
    lookups = [functools.partial(fn.__globals__.get, name) for name in global_names(fn.__code__)]
    lookups += [functools.partial(getattr, cell, "cell_contents") for cell in fn.__closure__ or ()]
    for lookup in lookups:
        try:
            value = lookup()
        except ValueError:  # A closure variable that has not been assigned yet.
            continue
        yield value, lookup


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")  # The body of a class uses the second.
    operations = (op for each in nested_code(code) for op in dis.get_instructions(each))
    return tuple(sorted({op.argval for op in operations if op.opname in loads}))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of all functions and classes defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)
