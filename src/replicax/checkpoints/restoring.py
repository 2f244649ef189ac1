"""One restore: everything is checked and read before anything changes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from replicax.checkpoints.agreement import Agreement, cause_of
from replicax.checkpoints.array_files import read_regions
from replicax.checkpoints.array_groups import array_name
from replicax.checkpoints.folder import OLDER, Folder
from replicax.checkpoints.items import ArraysItem, Item, IteratorItem
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type
from replicax.inputs.iterator import DistributedIterator


def restore(
    folder: Folder, step: int | None, items: Mapping[str, Item], hosts: Hosts, *, is_partial: bool
) -> int | None:
    """Restores `step`, or the newest. With `is_partial`, it may hold other items too."""
    which = "the newest step" if step is None else f"step {step}"
    agreement = Agreement(hosts, f"restore {sorted(items)} from {which} in {folder.path}")
    steps = agreement.on_chief(folder.steps)
    if step is None and not steps:
        return None
    if step is not None and step not in steps:
        newest = f"Its newest steps are {steps[-10:]}" if steps else "It has none at all"
        raise ValueError(f"{folder.path} has no checkpoint for step {step}. {newest}.")
    step = steps[-1] if step is None else step
    with contextlib.ExitStack() as undo:
        restoration = _Restoration(folder, step, hosts, undo)
        agreement.on_all(lambda: restoration.prepare(items, is_partial))
        undo.pop_all()
    for change in restoration.changes:
        change()
    return step


class _Restoration:
    """Gathers `changes` that cannot fail. What it has to change at once goes on `undo`."""

    def __init__(self, folder: Folder, step: int, hosts: Hosts, undo: contextlib.ExitStack) -> None:
        self._folder, self._step, self._hosts, self._undo = folder, step, hosts, undo
        self._files = folder.arrays(step)
        self.changes: list[Callable[[], None]] = []

    def prepare(self, items: Mapping[str, Item], is_partial: bool) -> None:
        for item in items.values():
            if isinstance(item, IteratorItem) and isinstance(item.iterator, DistributedIterator):
                item.iterator.close()  # On every host, even if another fails before it gets there.
        with self._naming(*items):
            entries = self._folder.items(self._step)
        self._check_names(items, entries, is_partial)
        states = {}
        for name, item in items.items():
            with self._naming(name):
                if isinstance(item, ArraysItem):
                    item.check_fit(entries[name])
                else:
                    states[item] = item.own_state(
                        entries[name], self._hosts.index, self._hosts.count
                    )
        for name, item in items.items():
            if isinstance(item, ArraysItem):
                with self._naming(name):
                    self._load(item)
        for item, state in states.items():  # Last, as a generator that has skipped cannot go back.
            with self._naming(item.name):
                self._move(item, state)

    def _check_names(self, items: Any, entries: Mapping[str, Any], is_partial: bool) -> None:
        shared = [name for name in items if name in entries]
        fix = f"To restore the rest, call `restore(items={shared})`." * bool(shared)
        if missing := [name for name in items if name not in entries]:
            with self._naming(*missing):
                raise ValueError(f"it holds only {list(entries)}. {fix}")
        if not is_partial and (extra := [name for name in entries if name not in items]):
            with self._naming(*extra):
                raise ValueError(f"it was saved, but is not among this manager's items. {fix}")

    def _load(self, item: ArraysItem) -> None:
        for group in item.groups:
            paths = group.paths
            try:
                stores = self._files.open(map(array_name, paths))
                for store, layout, path in zip(stores, group.layouts, paths):
                    if (
                        store.shape != bits_type(layout)[0]
                        or store.dtype.numpy_dtype != bits_type(layout)[1]
                    ):
                        raise ValueError(f"{array_name(path)} has another shape or dtype")
                self.changes.append(
                    group.load(functools.partial(read_regions, stores), range(len(paths)))
                )
            except ValueError as error:
                raise ValueError(
                    f"a file is damaged or unreadable ({cause_of(error)}). {OLDER}"
                ) from error

    def _move(self, item: IteratorItem, state: Any) -> None:
        iterator, before = item.iterator, item.iterator.get_state()

        def go_back() -> None:
            with contextlib.suppress(ValueError):
                iterator.set_state(before)

        iterator.set_state(state)
        self._undo.callback(go_back)

    @contextlib.contextmanager
    def _naming(self, *names: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"Cannot restore {', '.join(map(repr, names))} from step {self._step} in "
                f"{self._folder.path}: {error} No Variable was changed."
            ) from error.__cause__
