"""Slurm's compressed lists of nodes and of task counts."""

import itertools
import math
import re
from typing import NamedTuple

MAX_HOSTS = 1_000_000

_ENTRY = re.compile(r"(?:[\w.-]|\[[^\[\]]*\])+")
_PART = re.compile(r"\[([^\]]*)\]|([^\[]+)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,18})\))?")


class _Numbers(NamedTuple):
    values: range
    width: int


def expand_node_list(text: str) -> list[str]:
    """The hosts of a node list, in Slurm's order.

    >>> expand_node_list("gpu-a-[008-010,12],b7")
    ['gpu-a-008', 'gpu-a-009', 'gpu-a-010', 'gpu-a-12', 'b7']
    """
    entries = [_parse_entry(entry, text) for entry in _split_entries(text)]
    _check_size(sum(math.prod(map(_size, parts)) for parts in entries), text)
    return ["".join(name) for parts in entries for name in itertools.product(*map(_spell, parts))]


def expand_task_counts(text: str) -> list[int]:
    """The number of tasks on each node.

    >>> expand_task_counts("2(x3),1")
    [2, 2, 2, 1]
    """
    runs = []
    for entry in text.split(","):
        match = _COUNT.fullmatch(entry.strip())
        if not match:
            raise ValueError(f"The Slurm task counts {text!r} are not like '2(x3),1'.")
        runs.append((int(match[1]), int(match[2] or 1)))
    _check_size(sum(repeats for _, repeats in runs), text)
    return [count for count, repeats in runs for _ in range(repeats)]


def _split_entries(text: str) -> list[str]:
    if not re.fullmatch(r"\s*@(?:\s*[,\s]\s*@)*\s*", _ENTRY.sub("@", text)) or "@" in text:
        raise _malformed(text, "it must be names, with ranges in brackets, between commas")
    return _ENTRY.findall(text)


def _parse_entry(entry: str, text: str) -> list[str | list[_Numbers]]:
    return [
        literal or [_parse_range(item, text) for item in ranges.split(",")]
        for ranges, literal in _PART.findall(entry)
    ]


def _parse_range(item: str, text: str) -> _Numbers:
    match = _RANGE.fullmatch(item.strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise _malformed(text, f"{item!r} is neither a number nor a rising range")
    return _Numbers(range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1]))


def _size(part: str | list[_Numbers]) -> int:
    return 1 if isinstance(part, str) else sum(len(numbers.values) for numbers in part)


def _spell(part: str | list[_Numbers]) -> list[str]:
    if isinstance(part, str):
        return [part]
    return [str(value).zfill(numbers.width) for numbers in part for value in numbers.values]


def _check_size(hosts: int, text: str) -> None:
    if hosts > MAX_HOSTS:
        raise ValueError(
            f"The Slurm list {text[:200]!r} stands for more than {MAX_HOSTS:,} hosts. "
            "Check its ranges for a typing mistake."
        )


def _malformed(text: str, why: str) -> ValueError:
    return ValueError(
        f"The Slurm node list {text[:200]!r} is malformed: {why}, as in 'gpu[01-04,07],login1'."
    )
