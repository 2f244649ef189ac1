"""Makes steps out of batches, in agreement with the other hosts.

The prefetch thread reads a step's batches, sends their shapes to the other hosts, and puts them on
the devices on the guess that the other hosts have the same shapes. It never waits for those hosts,
so it can stop at any time. The guess is checked when the user asks for the step. If it was wrong,
the batches are padded and put on the devices again.
"""

import collections
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.tree_util import PyTreeDef

from replicax.core import arrays
from replicax.core.context import warn
from replicax.core.hosts import Ticket
from replicax.core.mesh import ReplicaMesh
from replicax.inputs import descriptions
from replicax.inputs.batches import HostBatch, LeafTypes, structure_error
from replicax.inputs.layouts import SplitLayout, StepLayout, WholeLayout
from replicax.inputs.options import InputOptions
from replicax.inputs.sources import SourceReader

# A name is part of a batch's types, so there may be ever new ones.
_MOST_LAYOUTS = 1024
_MOST_UNCHECKED = 1024
_SECONDS_FOR_CHECK = 2.0
_WHOLE_CHECKSUM_EVERY = 61


class InputStep:
    """This host's batches for one step. It has a `layout` or an `error`, or else is the end."""

    __slots__ = ("batches", "error", "is_last", "layout", "ticket", "value")

    def __init__(self) -> None:
        self.batches: Sequence[HostBatch | None] = ()
        self.layout: StepLayout | None = None
        self.error: BaseException | None = None
        self.ticket: Ticket | None = None  # Set until the other hosts have answered.
        self.value: Any = None  # The input on the devices, if it is there already.
        self.is_last = False


def replicas_of_hosts(replicas: ReplicaMesh) -> list[tuple[int, ...]]:
    """The ids of the replicas that each host has a device of."""
    if replicas.hosts.count == 1:
        return [tuple(replicas.local_devices)]
    held: list[dict[int, None]] = [{} for _ in range(replicas.hosts.count)]
    for replica, devices in enumerate(replicas.grid.reshape(replicas.size, -1)):
        for device in devices:
            held[device.process_index][replica] = None
    return [tuple(each) for each in held]


class BatchDistributor:
    """Reads steps from `readers`, and decides which rows go to which replica.

    `topic` labels its messages to the other hosts. It is the same on all, and new for each pass.
    """

    def __init__(
        self,
        replicas: ReplicaMesh,
        readers: Sequence[SourceReader],
        options: InputOptions,
        topic: str,
    ) -> None:
        self._replicas, self._readers, self._options = replicas, readers, options
        self._hosts, self._topic = replicas.hosts, topic
        self._asks_hosts = replicas.hosts.count > 1 and not options.even_batches
        self._layouts: dict[Hashable, Any] = {}  # By the batches' types, or their description.
        self._has_posted = False
        self.unfinished: list[HostBatch | None] = []  # Read for a step that an error interrupted.

    def produce(self, should_place: Callable[[], bool]) -> InputStep:
        """On the prefetch thread: the next step, as far as this host alone can tell."""
        step = InputStep()
        try:
            self._read(step)
            if step.layout and should_place() and self._options.fetch_to_device:
                step.value = step.layout.place(step.batches)
            if self._asks_hosts:
                message = [self._describe(step), self._detail(step)]
                step.ticket, self._has_posted = self._hosts.post(self._topic, message), True
        except BaseException as error:
            step.error, step.layout = error, None
        return step

    def agree_with_hosts(self, step: InputStep) -> None:
        """On the user's thread: replaces the guessed layout by the one all hosts agree on."""
        assert step.ticket is not None
        answers = self._hosts.collect(step.ticket, "waits for the next batch of a dataset")
        step.ticket, guess = None, step.layout
        try:
            step.layout = self._agree(step, *zip(*answers))
        except (TypeError, ValueError) as error:
            step.error, step.layout = error, None
        if step.layout is not guess:
            step.value = None

    def close(self) -> None:
        if self._asks_hosts:
            self._hosts.drop_topic(self._topic)

    def _remember(self, key: Hashable, layout: Any) -> Any:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        return self._layouts.setdefault(key, layout)

    def _read(self, step: InputStep) -> None:
        raise NotImplementedError

    def _describe(self, step: InputStep) -> str:
        types = [batch and descriptions.describe_types(batch.types) for batch in step.batches]
        return json.dumps(types)

    def _detail(self, step: InputStep) -> object:
        """What the other hosts are told of a step besides its types."""
        raise NotImplementedError

    def _agree(
        self, step: InputStep, types: Sequence[str], details: Sequence[Any]
    ) -> StepLayout | None:
        raise NotImplementedError


class GlobalBatchDistributor(BatchDistributor):
    """Every host reads the same global batches, and keeps its replicas' rows."""

    def __init__(
        self,
        replicas: ReplicaMesh,
        readers: Sequence[SourceReader],
        options: InputOptions,
        topic: str,
    ) -> None:
        super().__init__(replicas, readers, options, topic)
        self._asks_hosts = replicas.hosts.count > 1  # `even_batches` only spares them the wait.
        self._unchecked: collections.deque[Ticket] = collections.deque(maxlen=_MOST_UNCHECKED)
        self._has_warned = False

    def agree_with_hosts(self, step: InputStep) -> None:
        if not self._options.even_batches:
            return super().agree_with_hosts(step)
        assert step.ticket is not None
        is_first, unchecked = step.ticket.number == 0, self._unchecked
        unchecked.append(step.ticket)
        step.ticket = None
        # The wait is short and rare, since one host alone may read such a dataset.
        seconds = _SECONDS_FOR_CHECK if is_first or step.is_last else 0
        try:
            while unchecked and (answers := self._hosts.poll(unchecked[0], seconds)):
                unchecked.popleft()
                self._agree(step, *zip(*answers))
        except ValueError as error:
            step.error, step.layout, step.value = error, None, None

    def _read(self, step: InputStep) -> None:
        batch = self._readers[0].read()
        step.batches = (batch,)
        if batch is None:
            step.is_last = True
        elif (layout := self._layouts.get(batch.types)) is not None:
            step.layout = layout
        else:
            layout = SplitLayout(self._replicas, batch.tree, batch.types)
            step.layout = self._remember(batch.types, layout)

    def _detail(self, step: InputStep) -> object:
        if (batch := step.batches[0]) is None:
            return None
        is_due = not self._has_posted or batch.number % _WHOLE_CHECKSUM_EVERY == 0
        return batch.checksum() if is_due else batch.sampled_checksum()

    def _agree(
        self, step: InputStep, types: Sequence[str], details: Sequence[Any]
    ) -> StepLayout | None:
        fix = "To read different data on each host, use `distribute_datasets_from_function`."
        for host, theirs in enumerate(types):
            if theirs != types[0]:
                raise ValueError(
                    "`distribute_dataset` needs the same global batches on every host, but host 0 "
                    f"has {_in_words(types[0])} where host {host} has {_in_words(theirs)}. {fix}"
                )
        if len(set(details)) > 1 and not self._has_warned:
            self._has_warned = True
            warn(
                "The hosts' global batches differ, though each host takes only its own rows of "
                "them. Unless that is random augmentation, some rows will repeat and others go "
                f"missing: shuffle with the same seed on every host. {fix}"
            )
        return step.layout


def _in_words(description: str) -> str:
    (types,) = json.loads(description)
    return ", ".join(arrays.describe(*each) for each in types) if types else "no more batches"


class ReplicaBatchDistributor(BatchDistributor):
    """Each replica takes a whole batch: from its own reader, or in turn from the host's one."""

    _tree: PyTreeDef = None

    def _read(self, step: InputStep) -> None:
        readers, batches = self._readers, self.unfinished
        while len(batches) < len(self._replicas.local_devices):
            batches.append(readers[len(batches) % len(readers)].read())
        step.batches, self.unfinished = batches, []
        found = [batch for batch in batches if batch]
        if not found:
            step.is_last = not self._asks_hosts
            return
        self._tree = self._tree or found[0].tree
        for batch in found:
            if batch.tree != self._tree:
                raise structure_error("One replica's batch", batch.tree, "another's", self._tree)
        own = tuple([batch.types if batch else None for batch in batches])
        if (layout := self._layouts.get(own)) is None:
            known = dict(zip(self._replicas.local_devices, own))
            guess = [known.get(i, found[0].types) for i in range(self._replicas.size)]
            layout = self._remember(own, self._layout(guess))
        if self._options.even_batches and not layout.is_even:
            uneven = next((s for s in layout.specs if s and not s.is_even), "too few batches")
            raise ValueError(
                f"`even_batches=True` promised equal batches, but in one step the replicas have "
                f"{uneven}. Leave the option out, or drop the last batches."
            )
        step.layout = layout

    def _layout(self, types: Sequence[LeafTypes | None]) -> WholeLayout:
        """Equal types get the same object, since guess and agreement are compared by identity."""
        key = (WholeLayout, *types)
        return self._layouts.get(key) or self._remember(
            key, WholeLayout(self._replicas, self._tree, types)
        )

    def _detail(self, step: InputStep) -> object:
        if self._has_posted or not step.layout:
            return None
        return [descriptions.describe_tree(step.layout.tree)]

    def _agree(
        self, step: InputStep, types: Sequence[str], details: Sequence[Any]
    ) -> StepLayout | None:
        if trees := {host: detail[0] for host, detail in enumerate(details) if detail}:
            self._adopt_structure(trees)
        if (layout := self._layouts.get(types)) is None:
            by_replica: list[LeafTypes | None] = [None] * self._replicas.size
            for ids, description in zip(replicas_of_hosts(self._replicas), types):
                for replica, each in zip(ids, json.loads(description)):
                    by_replica[replica] = each and descriptions.read_types(each)
            layout = self._remember(types, self._layout(by_replica)) if any(by_replica) else None
        return layout

    def _adopt_structure(self, trees: dict[int, Any]) -> None:
        first, description = next(iter(trees.items()))
        for host, theirs in trees.items():
            if theirs != description:
                one, other = map(descriptions.read_tree, (theirs, description))
                raise structure_error(f"Host {host}'s batch", one, f"host {first}'s", other)
        self._tree = self._tree or descriptions.read_tree(description)
