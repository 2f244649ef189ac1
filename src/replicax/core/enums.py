"""The closed choices of the API. Each also accepts its members' names in any letter case."""

import enum
from typing import Self


class Choice(enum.Enum):
    """An enum whose constructor takes a member, or a member's name in any letter case."""

    __hash__ = object.__hash__  # Enum's own runs Python code, and each `reduce` hashes its op.

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        names = ", ".join(repr(name.lower()) for name in cls.__members__)
        raise ValueError(f"{value!r} is not a {cls.__name__}. Use one of {names}.")


class ReduceOp(Choice):
    """How the replicas' values are combined into one."""

    SUM = "SUM"
    MEAN = "MEAN"
    MIN = "MIN"
    MAX = "MAX"
    PROD = "PROD"


class VariableSynchronization(Choice):
    """When a Variable's copies are combined: at each write (`AUTO`, `ON_WRITE`) or when read."""

    AUTO = 0
    NONE = 1
    ON_WRITE = 2
    ON_READ = 3


class VariableAggregation(Choice):
    """How a Variable combines what the replicas write to it."""

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3
