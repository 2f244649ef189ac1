"""Runs an update's graph on the servers, in rounds of messages with compiled stages between."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from replicax.parameter_server.storage.changes import Messages
from replicax.parameter_server.storage.graph import Graph, GraphNode

Inputs = Callable[[GraphNode], np.ndarray]


class UpdateProgram:
    """Every server builds the same graph, so a node's number names its value in a message.

    Nothing is kept between rounds: each computes again from the inputs what it needs. That costs
    little, as XLA fuses elementwise work, and so the last round sees a write made meanwhile.
    """

    def __init__(self, graph: Graph, outputs: Mapping[int, Mapping[Hashable, GraphNode]]) -> None:
        """`outputs` gives, for each server, the nodes whose values it must have in the end."""
        self._nodes = graph.nodes
        self._outputs = outputs
        self._sent: dict[tuple[int, int], dict[Hashable, GraphNode]] = collections.defaultdict(dict)
        self._stages: dict[tuple[int, int | None], _Stage] = {}
        self.rounds = self._schedule()

    def exchange(self, server: int, number: int, inputs: Inputs, heard: Messages) -> Messages:
        return self._run(server, number, self._sent[server, number], inputs, heard)

    def finish(self, server: int, inputs: Inputs, heard: Messages) -> dict[Any, np.ndarray]:
        return self._run(server, None, self._outputs.get(server, {}), inputs, heard)

    def _schedule(self) -> int:
        """Works out which values each server sends in which round, and counts the rounds."""
        users: dict[GraphNode, set[int]] = collections.defaultdict(set)
        for server, outputs in self._outputs.items():
            for node in outputs.values():
                users[node].add(server)
        for node in reversed(self._nodes):
            for arg in node.args if users[node] else ():
                users[arg] |= users[node] if node.server is None else {node.server}
        known_after: dict[tuple[GraphNode, int], int] = {}
        for node in self._nodes:
            if not users[node]:
                continue
            for server in users[node] if node.server is None else [node.server]:
                rounds = max((known_after[arg, server] for arg in node.args), default=0)
                known_after[node, server] = rounds
            if node.server is not None:
                for user in users[node] - {node.server}:
                    self._sent[node.server, rounds][node.number] = node
                    known_after[node, user] = rounds + 1
        return max((number + 1 for _, number in self._sent), default=0)

    def _run(
        self,
        server: int,
        number: int | None,
        targets: Mapping[Hashable, GraphNode],
        inputs: Inputs,
        heard: Messages,
    ) -> dict[Any, np.ndarray]:
        if not targets:
            return {}
        if (server, number) not in self._stages:
            self._stages[server, number] = _Stage(self._nodes, list(targets.values()), server)
        stage = self._stages[server, number]
        arrays = [heard[n.number] if _is_remote(n, server) else inputs(n) for n in stage.sources]
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return dict(zip(targets, map(np.asarray, stage.compiled(*arrays))))


class _Stage:
    """A compiled function from a server's inputs and messages to some of its nodes."""

    def __init__(self, nodes: Sequence[GraphNode], targets: list[GraphNode], server: int) -> None:
        needed, steps = set(targets), []
        self.sources: list[GraphNode] = []
        for node in reversed(nodes):
            if node in needed and (node.fn is None or _is_remote(node, server)):
                self.sources.append(node)
            elif node in needed:
                needed.update(node.args)
                steps.append(node)

        def stage(*arrays: jax.Array) -> list[jax.Array]:
            values = dict(zip(self.sources, arrays))
            for node in reversed(steps):
                assert node.fn is not None
                values[node] = node.fn(*(values[arg] for arg in node.args))
            return [values[node] for node in targets]

        self.compiled = jax.jit(stage)


def _is_remote(node: GraphNode, server: int) -> bool:
    return node.server is not None and node.server != server
