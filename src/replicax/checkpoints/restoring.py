"""One restore: everything is checked and read before anything changes."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from replicax.checkpoints import format_1, matching
from replicax.checkpoints.agreement import Agreement, cause_of
from replicax.checkpoints.array_files import REPLICAS, ArrayFiles
from replicax.checkpoints.array_groups import ArrayGroup, ArraysOfVariable, Change, folder_name
from replicax.checkpoints.folder import Folder
from replicax.checkpoints.history import History
from replicax.checkpoints.items import ArraysItem, Item, IteratorItem
from replicax.checkpoints.manifest import OLDER
from replicax.checkpoints.orbax_compat import TREE
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type
from replicax.inputs.iterator import DistributedIterator

_logger = logging.getLogger("replicax")


class RestoreRequest(NamedTuple):
    step: int | None  # None for the one that was saved last.
    items: Mapping[str, Item]
    is_selection: bool  # The user has named the items, so the checkpoint may hold others.
    is_partial: bool


class Restored(NamedTuple):
    step: int
    is_newest: bool
    skipped: dict[str, str]


def restore(
    folder: Folder, request: RestoreRequest, hosts: Hosts, history: History
) -> Restored | None:
    which = "the newest step" if request.step is None else f"step {request.step}"
    how = " in part" * request.is_partial
    what = f"restore {sorted(request.items)}{how} from {which} in {folder.path}"
    agreement, noted = Agreement(hosts, what), []

    def choose() -> tuple[int, str, bool] | None:
        listing = folder.listing()
        if request.step is None and not listing.saved:
            history.note_restore(listing, None)
            if links := [x.step for x in listing.linked]:
                _logger.warning(
                    "replicax: %s has only the linked steps %s, and `restore()` takes none of "
                    "those. Pass the step to restore one.",
                    *(folder.path, links),
                )
            return None
        found = listing.saved[-1] if request.step is None else folder.require(listing, request.step)
        noted.append((listing, found))
        return found.step, found.name, [found] == listing.saved[-1:]

    if (chosen := agreement.on_chief(choose)) is None:
        return None
    step, name, is_newest = chosen
    with contextlib.ExitStack() as undo:
        restoration = _Restoration(folder, step, name, request, hosts, undo)
        agreement.on_all(restoration.prepare)
        undo.pop_all()
    while restoration.changes:
        restoration.changes.pop(0)()
    for listing, found in noted:
        history.note_restore(listing, found)
    if restoration.skipped and hosts.index == 0:
        lines = "".join(f"\n  {k}: {reason}" for k, reason in restoration.skipped.items())
        _logger.warning("replicax: restoring step %d in %s skipped:%s", step, folder.path, lines)
    return Restored(step, is_newest, restoration.skipped)


class _Restoration:
    """Gathers `changes` that cannot fail. What it has to change at once goes on `undo`."""

    def __init__(
        self,
        folder: Folder,
        step: int,
        name: str,
        request: RestoreRequest,
        hosts: Hosts,
        undo: contextlib.ExitStack,
    ) -> None:
        self._folder, self._step, self._name = folder, step, name
        self._request, self._hosts, self._undo = request, hosts, undo
        self._files = ArrayFiles(folder.store, name)
        self.changes: list[Change] = []
        self.skipped: dict[str, str] = {}

    def prepare(self) -> None:
        items = self._request.items
        for item in items.values():
            if isinstance(item, IteratorItem) and isinstance(item.iterator, DistributedIterator):
                item.iterator.close()  # On every host, even if another fails before it gets there.
        with self._naming(*items):
            self._manifest = self._folder.manifest(self._name)
        entries = self._manifest["items"]
        self._check_names(entries)
        is_format_1 = self._manifest["format_version"] == 1
        ties = format_1.ties_of(items.values()) if is_format_1 else {}
        fitting, states = {}, {}
        for name in (name for name in items if name in entries):
            with self._naming(name), self._skipping(name):
                if isinstance(item := items[name], ArraysItem):
                    entry = entries[name]
                    if is_format_1:
                        entry, copies = format_1.migrated(item, entry, ties)
                        self.skipped |= copies
                    misfits = matching.misfits(item.types, entry, self._request.is_partial)
                    self.skipped |= misfits
                    fitting[item] = item.types.keys() - misfits.keys()
                else:
                    hosts = self._hosts
                    states[item] = item.own_state(entries[name], hosts.index, hosts.count)
        if self.skipped and not states and not any(fitting.values()):
            with self._naming(*items):
                raise ValueError(f"nothing in it matches: {matching.summary(self.skipped)}.")
        for item, names in fitting.items():
            with self._naming(item.name):
                for group in item.groups:
                    self._load(group, names, entries[item.name]["arrays"])
        for item, state in states.items():  # Last, as a generator that has skipped cannot go back.
            with self._naming(item.name):
                self._move(item, state)

    def _check_names(self, entries: Mapping[str, Any]) -> None:
        items = self._request.items
        missing = [name for name in items if name not in entries]
        extra = [] if self._request.is_selection else [x for x in entries if x not in items]
        if self._request.is_partial:
            self.skipped |= dict.fromkeys(missing, "missing in the checkpoint")
            self.skipped |= dict.fromkeys(extra, "not among this manager's items")
            return
        shared = [name for name in items if name in entries]
        fix = f"To restore the rest, call `restore(items={shared})`." * bool(shared)
        if missing:
            with self._naming(*missing):
                raise ValueError(f"it holds only {list(entries)}. {fix}")
        if extra:
            with self._naming(*extra):
                raise ValueError(f"it was saved, but is not among this manager's items. {fix}")

    def _load(self, group: ArrayGroup, fitting: set[str], saved: Mapping[str, str]) -> None:
        tree, names = TREE, list(group.types)
        if not (numbers := [i for i, name in enumerate(names) if name in fitting]):
            return
        if isinstance(group, ArraysOfVariable) and (copies := group.replica_copies()):
            stacked = self._manifest.get(REPLICAS, {})
            if all(stacked.get(names[i]) == copies.types[names[i]] for i in numbers):
                tree, group, saved = REPLICAS, copies, stacked
        folders = {i: f"{tree}/{folder_name(names[i])}" for i in numbers}
        self._folder.check_files(
            self._name, self._manifest, [f"{x}/zarr.json" for x in folders.values()]
        )
        types = {i: bits_type(group.layouts[i]) for i in numbers}
        converted = {i for i in numbers if saved[names[i]] != group.types[names[i]]}
        try:
            read = self._files.reader(folders, types, converted, self._manifest.get("chunks"))
            self.changes.append(group.load(read, numbers))
        except OverflowError as error:
            raise ValueError(f"{error} Use a wider dtype.") from None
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
    def _skipping(self, name: str) -> Iterator[None]:
        """In a partial restore, passes over an item that does not fit at all."""
        try:
            yield
        except ValueError as error:
            if not self._request.is_partial:
                raise
            self.skipped[name] = str(error).partition(". ")[0].rstrip(".")

    @contextlib.contextmanager
    def _naming(self, *names: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"Cannot restore {', '.join(map(repr, names))} from step {self._step} in "
                f"{self._folder.path}: {error} No Variable was changed."
            ) from error.__cause__
