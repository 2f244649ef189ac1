"""A bounded queue that a background thread keeps full."""

import collections
import itertools
import threading
from collections.abc import Callable

import jax

from replicax.inputs.distributors import InputStep

# A thread that is blocked inside the source cannot be interrupted. It ends when the source returns.
_SECONDS_TO_STOP = 2.0


class Prefetcher:
    """Holds the next `size` results of `produce`, up to one whose `is_last` is true.

    `produce` gets a function that says whether to put its result on the devices. It must not raise,
    but may set a result's `error`; then nothing more is produced until that one is dropped and more
    are asked for. With a size of 0 there is no thread.
    """

    def __init__(self, produce: Callable[[Callable[[], bool]], InputStep], size: int) -> None:
        self.items: collections.deque[InputStep] = collections.deque()
        self._produce, self._size = produce, size
        self._wanted = 1
        self._is_over = self._is_awaited = False
        self._failed: InputStep | None = None
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def peek(self, count: int) -> list[InputStep]:
        """The next `count` items, or all that are left. They stay until they are dropped."""
        items = self.items
        with self._changed:
            if count != self._wanted:
                self._wanted = count
                self._changed.notify_all()
            while len(items) < count and not self._is_over and not self._has_failed():
                self._wait_for_more()
            if self._thread is not None and self._has_failed():
                self._thread.join()  # It has let go of the lock for the last time.
                self._thread = None
            return list(itertools.islice(items, count))

    def drop(self, count: int) -> None:
        with self._changed:
            for _ in range(count):
                self.items.popleft()
            self._changed.notify_all()

    def stop(self, timeout: float | None = _SECONDS_TO_STOP) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join(timeout)  # type: ignore[union-attr]

    def _has_failed(self) -> bool:
        return bool(self.items) and self.items[-1] is self._failed

    def _wait_for_more(self) -> None:
        if not self._size:
            self._add(self._produce(lambda: False))
        elif self._thread is None:
            args = (jax.config.jax_enable_x64,)  # type: ignore[attr-defined]
            thread = threading.Thread(None, self._fill, "replicax-prefetch", args, daemon=True)
            thread.start()
            self._thread = thread
        else:
            self._is_awaited = True
            try:
                self._changed.wait()
            finally:
                self._is_awaited = False

    def _should_place(self) -> bool:
        """`run_steps` stacks batches on the host. A waiting user's thread can place them itself."""
        return self._wanted == 1 and not self._is_awaited

    def _add(self, item: InputStep) -> None:
        self.items.append(item)
        self._is_over |= item.is_last
        self._failed = None if item.error is None else item

    def _fill(self, enable_x64: bool) -> None:
        items, changed = self.items, self._changed
        with jax.enable_x64(enable_x64):  # As a context, the setting belongs to one thread.
            while not self._is_over:
                item = self._produce(self._should_place)
                with changed:
                    self._add(item)
                    if len(items) >= self._wanted or self._is_over or self._failed:
                        changed.notify_all()
                    if self._failed:
                        return
                    while len(items) > max(self._size, self._wanted) and not self._is_over:
                        changed.wait()
