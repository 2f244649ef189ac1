"""`RulePartitioner`: from an array's path to its place on the mesh."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from replicax.core import arrays
from replicax.core.context import warn
from replicax.variables.partitioners import Partitioner, PathPartitioner, is_partitioner

_Target: TypeAlias = PartitionSpec | Partitioner | PathPartitioner | None

_PATHS_TO_SHOW = 3


class RulePartitioner(PathPartitioner):
    """Shards each array as the first rule says whose pattern is found in its path.

    A path is the array's keys, joined as in "layers/0/attention/kernel". That of a Variable of one
    array is its `name`. An optimizer's state follows its parameter, and scalars and random keys
    stay mirrored. A rule that matches no path gives a warning. On parameter servers, the first
    dimension for which the spec names an axis is split over the servers.

    Args:
        rules: From regular expressions, for `re.search`, to `PartitionSpec`s over the strategy's
            mesh. A partitioner may stand in the place of a spec.
        otherwise: The partitioner or spec of the arrays that no rule matches. By default they
            keep the sharding that they came with, or are mirrored.

    >>> rules = rx.RulePartitioner({"mlp/up": jax.P("data", "model")})
    >>> strategy = rx.MirroredStrategy(mesh={"data": -1, "model": 2}, variable_partitioner=rules)
    >>> with strategy.scope():
    ...     params = rx.Variable({"mlp": {"up": jnp.ones((8, 6))}})
    >>> params.sharding["mlp"]["up"].shard_shape((8, 6))
    (2, 3)
    """

    def __init__(self, rules: Mapping[str, _Target], otherwise: _Target = None) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError(
                "`rules` must be a dict from patterns to specs, such as "
                f"{{'kernel': P(None, 'model')}}, but is {rules!r:.80}."
            )
        self._rules = [
            (_compiled(pattern), _checked(target, f"The rule {pattern!r}"))
            for pattern, target in rules.items()
        ]
        self._otherwise = _checked(otherwise, "`otherwise`")
        self._unmatched = [pattern for pattern, _ in self._rules]
        self._first_paths: list[str] = []

    def __repr__(self) -> str:
        rules = {pattern.pattern: target for pattern, target in self._rules}
        return f"RulePartitioner({rules}, otherwise={self._otherwise})"

    def choose(
        self, path: str, shape: arrays.Shape, dtype: DTypeLike
    ) -> PartitionSpec | Partitioner | None:
        """Applies the rules to one array.

        Args:
            path: Such as "layers/0/kernel".
            shape: The array's shape.
            dtype: The array's dtype.

        Returns:
            Its spec, or the partitioner that decides, or None to leave it as it is.
        """
        if len(self._first_paths) < _PATHS_TO_SHOW and path not in self._first_paths:
            self._first_paths.append(path)
        self._unmatched = [pattern for pattern in self._unmatched if not pattern.search(path)]
        found = (target for pattern, target in self._rules if pattern.search(path))
        target = next(found, self._otherwise)
        if isinstance(target, PathPartitioner):
            return target.choose(path, shape, dtype)
        return target if len(shape) and not arrays.is_key(dtype) else None

    def _report_unused(self) -> None:
        if self._first_paths and self._unmatched:
            patterns, self._unmatched = [pattern.pattern for pattern in self._unmatched], []
            warn(
                f"These rules match no array's path, so they shard nothing: {patterns}. Correct or "
                f"remove them. The first paths are {self._first_paths}. That of a Variable of one "
                "array is its `name`."
            )
        for target in (*(target for _, target in self._rules), self._otherwise):
            if isinstance(target, PathPartitioner):
                target._report_unused()


def _compiled(pattern: str) -> re.Pattern[str]:
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"The rule {pattern!r} must be a string that holds a regular expression.")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"The rule {pattern!r} is no regular expression: {error}. Write `.*` for any text."
        ) from None


def _checked(target: _Target, what: str) -> _Target:
    if not (isinstance(target, PartitionSpec) or is_partitioner(target)):
        raise TypeError(
            f"{what} must give a `PartitionSpec`, such as P(None, 'model'), or a partitioner, but "
            f"gives {target!r:.80}."
        )
    return target
