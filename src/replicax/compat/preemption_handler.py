"""`PreemptionCheckpointHandler`, a view of `CheckpointManager.save_if_preempted`."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from replicax.checkpoints.manager import CheckpointManager
from replicax.core.preemption_notice import PREEMPTED_STATUS

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SECONDS_BETWEEN_POLLS = 1.0


@dataclasses.dataclass(frozen=True)
class TerminationConfig:
    """How a `PreemptionCheckpointHandler` learns of a preemption, and what it does then.

    Args:
        termination_watcher_fn: Asked between steps, at most once a second. True acts as SIGTERM.
        exit_fn: Called last, in place of exiting with status 143.
        grace_period: Only advice: the checkpoint is always saved at once.
        save_fn: Called on every host once the checkpoint is complete, to save other things.
    """

    termination_watcher_fn: Callable[[], bool] | None = None
    exit_fn: Callable[[], object] | None = None
    grace_period: float | None = None
    save_fn: Callable[[], object] | None = None


class PreemptionCheckpointHandler:
    """Restores the newest checkpoint. After SIGTERM on any host, all save the same step and exit.

    Checkpoints are numbered by `total_run_calls`. Give any that you save yourself that number too.

    Args:
        cluster_resolver: Not needed, since the hosts are those of the items' strategy.
        checkpoint_or_checkpoint_manager: A `CheckpointManager`, or a dict of items for a new one.
        checkpoint_dir: The directory for a dict of items. It keeps only the newest checkpoint.
        termination_config: A `TerminationConfig`.

    >>> import tempfile
    >>> count = rx.Variable(0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     handler = rx.PreemptionCheckpointHandler(None, {"count": count}, directory)
    ...     while handler.total_run_calls < 3:
    ...         _ = handler.run(count.assign_add, 2)
    >>> int(count)
    6
    """

    def __init__(
        self,
        cluster_resolver: object,
        checkpoint_or_checkpoint_manager: CheckpointManager | Mapping[str, Any],
        checkpoint_dir: str | os.PathLike[str] | None = None,
        termination_config: TerminationConfig | None = None,
    ) -> None:
        if not isinstance(termination_config, TerminationConfig | None):
            raise TypeError(
                "`termination_config` must be an `rx.TerminationConfig`, but is "
                f"{termination_config!r:.80}."
            )
        self._config = termination_config or TerminationConfig()
        self._manager = _manager_for(checkpoint_or_checkpoint_manager, checkpoint_dir)
        self._known_step = self._manager.restore()
        self._run_calls = self._known_step or 0
        self._next_poll = 0.0

    @property
    def total_run_calls(self) -> int:
        """How many calls of `run` have finished, those before a restart included."""
        return self._run_calls

    def run(
        self, distributed_train_function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Returns the function's result, unless it first has to save and exit.

        Args:
            distributed_train_function: One training step. If the checkpoint holds an iterator,
                take the batch inside this function, or a restart would skip one.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.
        """
        saved = self._manager._own_step
        if saved not in (self._known_step, self._run_calls, None):
            raise ValueError(
                f"The manager is at checkpoint {saved} after {self._run_calls} calls of `run`, so "
                "a restart would go on from the wrong call. Save with "
                "`manager.save(handler.total_run_calls)`."
            )
        self._known_step = saved
        self.save_checkpoint_if_preempted(self._run_calls)
        result = distributed_train_function(*args, **kwargs)
        self._run_calls += 1
        return result

    def save_checkpoint_if_preempted(self, checkpoint_number: int | None = None) -> None:
        """Saves and exits if any host has had SIGTERM. It is for a loop that does not use `run`.

        Args:
            checkpoint_number: By default one more than the manager's last.
        """
        if checkpoint_number is None:
            checkpoint_number = max(self._manager._own_step or 0, self._run_calls) + 1
        self._poll_watcher()
        if not self._manager.save_if_preempted(checkpoint_number):
            return
        if self._config.save_fn:
            self._config.save_fn()
        if not self._config.exit_fn:
            raise SystemExit(PREEMPTED_STATUS)
        self._config.exit_fn()

    def watch_preemption_scope(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that does nothing: a preemption never interrupts a step."""
        return contextlib.nullcontext()

    def _poll_watcher(self) -> None:
        watcher = self._config.termination_watcher_fn
        if watcher and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _SECONDS_BETWEEN_POLLS
            if watcher():
                self._next_poll = math.inf  # A second SIGTERM would end the process.
                signal.raise_signal(signal.SIGTERM)


def _manager_for(given: object, directory: str | os.PathLike[str] | None) -> CheckpointManager:
    if isinstance(given, CheckpointManager):
        return given
    if not isinstance(given, Mapping):
        raise TypeError(
            f"Pass an `rx.CheckpointManager`, or a dict of what to save, not {given!r:.80}."
        )
    if directory is None:
        raise ValueError("A dict of items needs a `checkpoint_dir` to be saved in.")
    return CheckpointManager(directory, given, max_to_keep=1)
