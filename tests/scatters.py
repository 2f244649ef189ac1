"""One call of each `scatter_*` method, and what a plain loop makes of them."""

import numpy as np

import replicax as rx

START = np.arange(1.0, 16.0, dtype=np.float32).reshape(5, 3)
_IDS, _PLACES = np.array([4, 0, 4, 2]), np.array([[4, 2], [0, 1], [4, 2]])
_ROWS = np.random.default_rng(0).uniform(1, 20, (4, 3)).astype(np.float32)
_RULES = {
    **{"update": lambda _, new: new, "add": np.add, "mul": np.multiply, "sub": np.subtract},
    **{"div": np.divide, "min": np.minimum, "max": np.maximum},
}
_ND = ("update", "add", "min", "sub", "max")


def scatter_in_every_way(variable, after=lambda: None):
    """Returns what `after` gives after each call."""
    seen = []
    for number, op in enumerate(_RULES):
        getattr(variable, f"scatter_{op}")(rx.IndexedSlices(np.roll(_ROWS, number), _IDS))
        seen.append(after())
    for number, op in enumerate(_ND):
        getattr(variable, f"scatter_nd_{op}")(_PLACES, _ROWS[number % 4])
        seen.append(after())
    return seen


def after_each_scatter():
    array, seen = START.copy(), []
    calls = [(op, _IDS, np.roll(_ROWS, number)) for number, op in enumerate(_RULES)]
    calls += [(op, map(tuple, _PLACES), _ROWS[number % 4]) for number, op in enumerate(_ND)]
    for op, places, values in calls:
        for place, value in zip(places, values):
            array[place] = _RULES[op](array[place], value)
        seen.append(array.copy())
    return seen
