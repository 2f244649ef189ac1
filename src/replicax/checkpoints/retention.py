"""Which checkpoints stay, and the metrics that decide it."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replicax.core.counts import require_count

if TYPE_CHECKING:
    from replicax.checkpoints.folder import Checkpoint


@dataclasses.dataclass
class Retention:
    max_to_keep: int | None
    keep_every: int | None
    keep_best: tuple[str, str] | None

    def __post_init__(self) -> None:
        for name in ("max_to_keep", "keep_every"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, require_count(name, count, 1))
        match self.keep_best:
            case None | (str(), "min" | "max"):
                pass
            case _:
                raise ValueError(
                    "`keep_best` must be a metric's name and 'min' or 'max', such as "
                    f"('loss', 'min'), but is {self.keep_best!r:.60}."
                )

    def best(self, saved: Sequence["Checkpoint"]) -> int | None:
        """The best step; of equal ones, the first saved. Orbax's `BestN` would let NaN win."""
        if self.keep_best is None:
            return None
        name, mode = self.keep_best
        values = {x.step: x.record.metrics.get(name, math.nan) for x in saved}
        ranked = [step for step, value in values.items() if not math.isnan(value)]
        return (min if mode == "min" else max)(ranked, key=values.__getitem__, default=None)

    def expired(self, saved: Sequence["Checkpoint"]) -> list["Checkpoint"]:
        """Those to delete, of checkpoints in the order of their saves."""
        from replicax.checkpoints import orbax_compat

        keep = orbax_compat.preserved(saved, self.max_to_keep, self.keep_every, self.best(saved))
        return [checkpoint for checkpoint, stays in zip(saved, keep) if not stays]

    def checked_metrics(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        if metrics is None:
            return {}
        if not isinstance(metrics, Mapping) or not all(isinstance(k, str) for k in metrics):
            raise TypeError(
                f"`metrics` must be a dict such as {{'loss': 0.3}}, but is {metrics!r:.60}."
            )
        if metrics and self.keep_best and self.keep_best[0] not in metrics:
            raise ValueError(
                f"`keep_best` ranks by {self.keep_best[0]!r}, but `metrics` has only "
                f"{list(metrics)}. Add that metric, or pass these values as `metadata=`."
            )
        return {name: _number(name, value) for name, value in metrics.items()}


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Integral):
        return int(value)
    if (
        not hasattr(value, "__float__")
        or isinstance(value, str)
        or np.prod(getattr(value, "shape", ())) != 1
    ):
        raise TypeError(
            f"The metric {name!r} must be one number, but is {value!r:.60}. Reduce it first, or "
            "pass it as `metadata=`."
        )
    return float(value.item() if getattr(value, "shape", ()) else value)
