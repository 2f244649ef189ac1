"""Lets an object that holds one array stand in for it in arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def _forward(op: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "ArrayOperators", *others: Any) -> Any:
        operands = [
            x.__jax_array__() if isinstance(x, ArrayOperators) else x for x in (self, *others)
        ]
        return op(*(reversed(operands) if reflected else operands))

    return method


def _both(op: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(op), _forward(op, reflected=True)


class ArrayOperators:
    """Python's operators and conversions, applied to the result of `__jax_array__`."""

    __slots__ = ()
    __array_priority__ = 100  # NumPy arrays then defer to the reflected operators.

    def __jax_array__(self) -> Any:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype=dtype, copy=copy)

    def __format__(self, spec: str) -> str:
        return format(self.__jax_array__(), spec) if spec else str(self)

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __matmul__, __rmatmul__ = _both(operator.matmul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __xor__, __rxor__ = _both(operator.xor)
    __lshift__, __rlshift__ = _both(operator.lshift)
    __rshift__, __rrshift__ = _both(operator.rshift)
    __lt__ = _forward(operator.lt)
    __le__ = _forward(operator.le)
    __gt__ = _forward(operator.gt)
    __ge__ = _forward(operator.ge)
    __eq__ = _forward(operator.eq)
    __ne__ = _forward(operator.ne)
    __neg__ = _forward(operator.neg)
    __pos__ = _forward(operator.pos)
    __abs__ = _forward(operator.abs)
    __invert__ = _forward(operator.invert)
    __getitem__ = _forward(operator.getitem)
    __iter__ = _forward(iter)
    __bool__ = _forward(bool)
    __int__ = _forward(int)
    __index__ = _forward(operator.index)
    __float__ = _forward(float)
    __complex__ = _forward(complex)
    __hash__ = object.__hash__
