"""Turns the writes at the end of a program into results. Most steps then need no callback."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core as jex
from jax.sharding import PartitionSpec

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.parameter_server.variables.host_call import host_call_p


class LastWrites:
    """Replays a jaxpr without the writes that no read follows and no control flow encloses."""

    def __init__(self, closed: jax_compat.AnyJaxpr, replicas: ReplicaMesh) -> None:
        self._closed, self._replicas = closed, replicas
        calls = list(self._server_calls(closed))
        count = len(list(itertools.takewhile(_is_write, reversed(calls))))
        self._first = len(calls) - count
        self.writes = calls[self._first :]

    def replay(self, *args: Any) -> tuple[list[Any], list[list[Any]]]:
        """The jaxpr's outputs, and the operands for each of `writes`."""
        return self._replay(self._closed, args, itertools.count())

    def _replay(
        self, closed: jax_compat.AnyJaxpr, args: Sequence[Any], numbers: Iterator[int]
    ) -> Any:
        held = []

        def rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if not _calls_servers(eqn):
                return jaxprs.bind(eqn, operands)
            if (body := self._body(eqn)) is None:
                if next(numbers) < self._first:
                    return jaxprs.bind(eqn, operands)
                held.append(operands)
                return []

            def inline(*arrays: Any) -> Any:
                return self._replay(body, arrays, numbers)

            whole = PartitionSpec()  # There is only one replica.
            is_step = eqn.primitive.name == "shard_map"
            call = self._replicas.shard_map(inline, whole, whole) if is_step else inline
            outputs, inner = call(*operands)
            held.extend(inner)
            return outputs

        return jaxprs.evaluate(closed, args, rule), held

    def _server_calls(self, closed: jax_compat.AnyJaxpr) -> Iterator[jex.JaxprEqn]:
        """Each call to the servers in order, or the control flow that encloses it."""
        for eqn in filter(_calls_servers, jax_compat.open_jaxpr(closed)[0].eqns):
            body = self._body(eqn)
            yield from [eqn] if body is None else self._server_calls(body)

    def _body(self, eqn: jex.JaxprEqn) -> jax_compat.AnyJaxpr | None:
        """The body of a plain call or of a step, which always runs exactly once."""
        is_step = eqn.primitive.name == "shard_map" and eqn.params["mesh"] == self._replicas.mesh
        opened = jaxprs.open_equation(eqn, eqn.invars)
        return opened.bodies[0] if opened and (is_step or jaxprs.is_plain_call(eqn)) else None


def _calls_servers(eqn: jex.JaxprEqn) -> bool:
    return any(inner.primitive is host_call_p for inner in jaxprs.with_nested(eqn))


def _is_write(eqn: jex.JaxprEqn) -> bool:
    return eqn.primitive is host_call_p and not eqn.outvars
