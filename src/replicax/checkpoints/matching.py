"""Compares an item's arrays with a checkpoint's, by names and by types such as "float32[4,3]"."""

import re
from collections.abc import Mapping
from typing import Any


def misfits(types: Mapping[str, str], entry: Mapping[str, Any], is_partial: bool) -> dict[str, str]:
    """Why each array that does not fit is skipped. Unless `is_partial`, any of them is an error."""
    if (saved := entry.get("arrays")) is None:
        raise ValueError("it was saved as an iterator, but is now a Variable.")
    found = {
        name: f"{saved.get(name, 'missing')} in the checkpoint "
        f"and {types.get(name, 'missing')} here"
        for name in saved | dict(types)
        if name not in saved or name not in types or not _fits(saved[name], types[name], is_partial)
    }
    if found and not is_partial:
        raise ValueError(
            f"{summary(found)}. Make the item as it was when it was saved, leave it out with "
            "`restore(items=[...])`, or take what matches with `restore(partial=True)`."
        )
    return found


def summary(reasons: Mapping[str, str]) -> str:
    first = [f"{name} is {reason}" for name, reason in list(reasons.items())[:5]]
    return "; ".join(first) + f", and {len(reasons) - 5} more differ" * (len(reasons) > 5)


def _fits(saved: str, wanted: str, converts_floats: bool) -> bool:
    (old, _, old_shape), (new, _, new_shape) = saved.partition("["), wanted.partition("[")
    if not old_shape or not new_shape:
        # A Python number, such as a TrainState's first step, turns into an array in a step.
        return {old_shape, new_shape} <= {"", "]"} and _kind(old) == _kind(new)
    are_floats = _kind(old) == _kind(new) == "float"
    return old_shape == new_shape and (old == new or (converts_floats and are_floats))


def _kind(dtype: str) -> str:
    match = re.match("b?(float)|u?(int)", dtype)
    return match[1] or match[2] if match else dtype
