"""Notebook views of what lives on which parameter server. They ask the servers nothing."""

import collections
from collections.abc import Iterable, Sequence

from replicax.core import arrays, html
from replicax.parameter_server.roster import TaskRoster, names
from replicax.parameter_server.storage.layout import StoredArray
from replicax.variables.layout import Layout
from replicax.variables.structure import Structure
from replicax.variables.views import contents, index_text, num_bytes, path_of


def placement(leaves: Sequence[StoredArray]) -> str:
    servers = {server for leaf in leaves for server in leaf.layout.servers}
    return f"on {html.counted(len(servers), 'parameter server')}"


def strategy_html(roster: TaskRoster, leaves: Iterable[StoredArray]) -> str:
    held: collections.Counter[int] = collections.Counter()
    for leaf in leaves:
        for shard, shape in enumerate(leaf.layout.shapes(leaf.shape)):
            held.update(dict.fromkeys(leaf.holders(shard), num_bytes(shape, leaf.dtype)))
    most = max(held.values(), default=0)
    rows = [
        [task, html.code(str(roster.addresses[task]))] for task in roster.servers + roster.workers
    ]
    for i, row in enumerate(rows[: len(roster.servers)]):
        row += [html.bar(0, held[i], most), html.format_bytes(held[i])]
    workers, servers = len(roster.workers), len(roster.servers)
    return html.card(
        "ParameterServerStrategy",
        f"{html.counted(workers, 'worker')}, {html.counted(servers, 'server')}",
        html.table(("task", "address", "Variables", ""), rows[: html.MOST_ROWS], len(rows)),
    )


def variable_html(
    name: str,
    structure: Structure,
    layouts: Sequence[Layout],
    leaves: Sequence[StoredArray],
    roster: TaskRoster,
) -> str:
    """A row for each shard of a single array, or for each array of a pytree."""
    summary = f"{contents(structure, layouts)}, {placement(leaves)}"
    if structure.is_single:
        return html.card(name, summary, _by_shard(leaves[0], roster))
    rows = [
        (
            path_of(structure, index),
            html.code(arrays.describe(layout.shape, layout.dtype)),
            names([roster.servers[server] for server in leaf.layout.servers]),
        )
        for index, layout, leaf in zip(range(html.MOST_ROWS), layouts, leaves)
    ]
    return html.card(name, summary, html.table(("array", "type", "shards on"), rows, len(leaves)))


def _by_shard(leaf: StoredArray, roster: TaskRoster) -> html.Html:
    layout = leaf.layout
    parts: list[tuple[str, str]] = [(html.bar(0, 1, 1), "all")]
    if (axis := layout.axis) is not None:
        parts = [(html.bar(*b, leaf.shape[axis]), index_text(axis, *b)) for b in layout.bounds()]
    rows = [
        (roster.servers[server], *part, html.format_bytes(num_bytes(shape, leaf.dtype)))
        for server, part, shape in zip(layout.servers, parts, layout.shapes(leaf.shape))
    ]
    return html.table(("task", "holds", "", "size"), rows[: html.MOST_ROWS], len(rows))
