"""The shape of the side channel: a tree, so that no host serves more than a few others.

Each host is the root of a run of consecutive hosts, and the chief is the root of all. A job of up
to `fan_out + 1` hosts is a star.
"""

from replicax.cluster import environment

_FAN_OUT_VARIABLE = "REPLICAX_FAN_OUT"
_DEFAULT_FAN_OUT = 4


def fan_out() -> int:
    """The most hosts that connect to one."""
    if not environment.is_set(_FAN_OUT_VARIABLE):
        return _DEFAULT_FAN_OUT
    if (count := environment.number(_FAN_OUT_VARIABLE)) < 1:
        raise ValueError(f"{_FAN_OUT_VARIABLE} must be at least 1, but is {count}.")
    return count


def branches(subtree: range) -> list[range]:
    """The subtrees of the children of the host `subtree[0]`."""
    below = len(subtree) - 1
    count = min(fan_out(), below)
    ends = [subtree.start + 1 + below * i // count for i in range(count + 1)] if count else []
    return list(map(range, ends, ends[1:]))


def path_to(host: int, count: int) -> list[range]:
    """The subtrees from the chief's down to that of `host`, in a job of `count` hosts."""
    path = [range(count)]
    while path[-1].start != host:
        path.append(next(branch for branch in branches(path[-1]) if host in branch))
    return path


def depth(count: int) -> int:
    """The most connections between the chief and a host."""
    return 1 + depth(-(-(count - 1) // fan_out())) if count > 1 else 0
