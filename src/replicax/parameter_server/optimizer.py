"""The update back end on parameter servers: workers push gradients, and servers apply them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.pickling import pickle_code
from replicax.jaxprs.markers import Note, mark
from replicax.parameter_server.shipping import OnServers
from replicax.parameter_server.storage.changes import Write
from replicax.parameter_server.storage.layout import ShardLayout, StoredArray
from replicax.parameter_server.storage.store import NoValueError
from replicax.parameter_server.storage.update import InstalledRule, Slot, Update, UpdateSignature
from replicax.parameter_server.variables.gradients import GradientSplitter, servers_of
from replicax.parameter_server.variables.server_access import ServerAccess
from replicax.parameter_server.variables.server_storage import ServerStorage
from replicax.training.optimizer.backend import UpdateBackend, UpdateRequest
from replicax.training.optimizer.lazy import LazyUpdate
from replicax.training.optimizer.rule import UpdateRule
from replicax.variables.embedding import IndexedSlices
from replicax.variables.owner import current_owner
from replicax.variables.variable import Variable


class ServerUpdateBackend(UpdateBackend, OnServers):
    """The state lies beside the parameters' shards, and reaches a worker only if it is read."""

    def __init__(self, access: ServerAccess, request: UpdateRequest) -> None:
        self.shared = access.require_coordinator("An Optimizer").reserve()
        self._access, self._rule, self._parameters = access, request.rule, request.parameters
        self._scale = request.loss_scale
        trained = self._parameters.select([_slots(v) for v in self._parameters.variables])
        self.state = _new_state(access, request, [slot.leaf for slot in trained])
        self._own = [self.state, *request.bookkeeping]
        own = [slot for variable in self._own for slot in _slots(variable)]
        self._owners = [*range(len(trained)), *request.form.owners]
        owners = self._owners + [None] * len(own)
        self._slots = [slot._replace(parameter=p) for slot, p in zip(trained + own, owners)]
        self._owner = owner = _storage(self.state).remote.owner
        holders, servers = servers_of([slot.leaf for slot in self._slots]), access.channel.servers
        _pickled(self._rule, "The Optax transformation")
        servers.execute({s: [InstalledRule(owner, s, self._slots, self._rule)] for s in holders})
        signature = UpdateSignature(pickle_code(_first_state), first_written=len(trained))
        with contextlib.suppress(NoValueError):  # The state will come from a checkpoint.
            servers.write([Write(owner, dict.fromkeys(holders, Update(owner, signature)))])

    def apply(self, local: Sequence[Any], extra_args: dict[str, Any]) -> None:
        leaves, tree = jax.tree.flatten(extra_args)
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, (jax.Array, np.ndarray))}
        static = {i: x for i, x in enumerate(leaves) if i not in traced}
        layouts = self._parameters.layouts() + [y for v in self._own for y in v._storage.layouts]
        held = [jax.ShapeDtypeStruct(layout.shape, layout.dtype) for layout in layouts]
        types = [None if g is None else x for g, x in zip(local, held)]
        dtypes = [x.dtype for x in traced.values()]
        function = _NextValues(tree, static, dtypes, types, held, self._owners)
        extras = [to_bits(x) for x in traced.values()]
        tables = {i: g for i, g in enumerate(local) if isinstance(g, IndexedSlices)}
        # The servers trace the arrays among the extra arguments, and both sides must judge alike.
        update = function.bound(self._rule, mark(extras, Note.TRACED))
        if tables:
            function.lazy = sorted(LazyUpdate(update, types, held, self._owners, tables).tables)
        else:  # A faulty update raises here, and not on a server.
            jax.eval_shape(update, *types, *held)
        extras += [] if self._scale is None else [self._scale.value["scale"]]
        signature = UpdateSignature(
            _pickled(function, "An extra argument of `apply_gradients`"),
            num_gradients=len(local),
            extras=tuple(map(bits_type, extras)),
        )
        sent = {i: g.values if i in tables else g for i, g in enumerate(local) if g is not None}
        labels = {i: self._parameters.label(i) for i in tables}
        splitter = GradientSplitter(
            self._owner, self._slots, signature, list(sent), labels, function.lazy
        )
        operands = [*sent.values(), *(g.indices for g in tables.values()), *extras]
        changed = list(map(_storage, [*self._parameters.variables, *self._own]))
        self._access.channel.write(splitter, operands, {each.remote.owner for each in changed})
        for storage in changed:
            storage.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shared"}


def _new_state(
    access: ServerAccess, request: UpdateRequest, trained: list[StoredArray]
) -> Variable:
    form, (first, *others) = request.form, servers_of(trained)
    leaves = []
    for x, owner in zip(form.types, form.owners):
        layout = ShardLayout((first,)) if owner is None else trained[owner].layout
        # Each server has its own copy of scalars, so Adam's step count needs no messages.
        copies = tuple(others) if owner is None and not x.shape else ()
        leaves.append(StoredArray(*bits_type(x), layout, copies))
    access.placer.account(leaves)
    storage = ServerStorage.empty(access, "Variable 'optimizer state'", form.types, leaves)
    return Variable._over(current_owner(), "optimizer state", form.structure, storage)


def _storage(variable: Variable) -> ServerStorage:
    if not isinstance(variable._storage, ServerStorage):
        raise ValueError(
            f"{variable._label} is not on the parameter servers, so they cannot train it. Make it "
            "inside `with strategy.scope():`."
        )
    return variable._storage


def _slots(variable: Variable) -> list[Slot]:
    remote = _storage(variable).remote
    return [Slot(remote.owner, number, leaf, None) for number, leaf in enumerate(remote.leaves)]


def _pickled(value: object, what: str) -> bytes:
    try:
        return pickle_code(value)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled, so the servers cannot run the update: {error} For a "
            "setting that changes, use a schedule or `optax.inject_hyperparams`."
        ) from error


def _first_state(rule: UpdateRule, _: object, slots: list[Any], extras: object) -> list[Any]:
    return list(map(to_bits, rule.initial_state(slots[: len(rule.parameters.places)])))


@dataclasses.dataclass
class _NextValues:
    """What the servers run for one `apply_gradients`. The fields are as `LazyUpdate` has them."""

    extras_tree: jax.tree_util.PyTreeDef
    static_extras: dict[int, Any]
    extra_dtypes: Sequence[Any]
    gradient_types: Sequence[jax.ShapeDtypeStruct | None]
    held_types: Sequence[jax.ShapeDtypeStruct]
    owners: Sequence[int | None]
    lazy: Sequence[int] = ()

    def bound(self, rule: UpdateRule, extras: Sequence[Any]) -> Callable[..., list[Any]]:
        """The rule with its extra arguments, whose arrays come as bits."""
        traced, static = map(from_bits, extras, self.extra_dtypes), self.static_extras
        count = self.extras_tree.num_leaves
        leaves = [static[i] if i in static else next(traced) for i in range(count)]
        return functools.partial(rule, self.extras_tree.unflatten(leaves))

    def __call__(
        self, rule: UpdateRule, gradients: list[Any], slots: list[Any], extras: list[Any]
    ) -> list[Any]:
        if len(extras) > len(self.extra_dtypes):
            # Another worker may have changed the loss scale since this one read it.
            ratio = slots[-1] / extras[-1]
            with jax.numpy_dtype_promotion("standard"):
                gradients = [(g * ratio).astype(g.dtype) for g in gradients]
        gradients = [None if x is None else g for g, x in zip(gradients, self.gradient_types)]
        for i, x in enumerate(rule.state_types, start=len(gradients)):
            slots[i] = from_bits(slots[i], x.dtype)
        update = self.bound(rule, extras)
        if self.lazy:
            lazy = LazyUpdate(update, self.gradient_types, self.held_types, self.owners, self.lazy)
            assert lazy.tables == set(self.lazy)
            update = lazy
        return list(map(to_bits, update(*gradients, *slots)))
