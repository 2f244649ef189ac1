"""The `Optimizer` of a `ParameterServerStrategy`: workers push gradients, servers apply them."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.pickling import pickle_code
from replicax.parameter_server.per_worker import Recipe
from replicax.parameter_server.shipping import Parcel, Shippable, Shipper
from replicax.parameter_server.storage.changes import Write
from replicax.parameter_server.storage.layout import Layout, Leaf
from replicax.parameter_server.storage.store import NoValueError
from replicax.parameter_server.storage.update import Form, Rule, Slot, Update
from replicax.parameter_server.variables.gradients import GradientSplitter, servers_of
from replicax.parameter_server.variables.variable import ServerVariable
from replicax.training.optimizer import sparse
from replicax.training.optimizer.optimizer import Optimizer
from replicax.variables.embedding import IndexedSlices


class ServerOptimizer(Optimizer, Shippable):
    """Its state lies beside the shards of the parameters, and never goes to a worker unasked."""

    _state: ServerVariable

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        session, owner = self._strategy._session, self._state._remote.owner
        count = len(self._parameters.places)
        own = [slot for v in self._state_variables().values() for slot in _slots(v)]
        owners = [*range(count), *self._form.owners, *[None] * len(own)]
        every = self._parameter_slots() + own
        self._slots = [slot._replace(parameter=p) for slot, p in zip(every, owners)]
        servers, subject = servers_of([slot.leaf for slot in every]), self._without_variables()
        _pickled(subject, "The Optax transformation")
        session.servers.execute({s: [Rule(owner, s, self._slots, subject)] for s in servers})
        form = Form(pickle_code(_first_state), first_written=count)
        with contextlib.suppress(NoValueError):  # Then a checkpoint has to give the state too.
            session.servers.write([Write(owner, dict.fromkeys(servers, Update(owner, form)))])
        self._parcel = session.shipper.wrap(session.shipper.pickle(Recipe(_rebuilt, vars(self))))

    def _new_state(self, shard_state: bool | str) -> ServerVariable:
        self._strategy._require_coordinator("An Optimizer")
        parameters = [slot.leaf for slot in self._parameter_slots()]
        first, *others = servers_of(parameters)
        leaves = []
        for x, owner in zip(self._form.types, self._form.owners):
            layout = Layout((first,)) if owner is None else parameters[owner].layout
            # With a copy of the step count on each server, Adam needs no talk between them.
            copies = tuple(others) if owner is None and not x.shape else ()
            leaves.append(Leaf(*bits_type(x), layout, copies))
        structure, state_types = self._form.structure, self._form.types
        return ServerVariable._at(self._strategy, "optimizer state", structure, state_types, leaves)

    def _parameter_slots(self) -> list[Slot]:
        return self._parameters.select([_slots(v) for v in self._parameters.variables])

    def _without_variables(self) -> Optimizer:
        """An Optimizer that can only work out updates, which is all that a server needs."""
        bare = object.__new__(Optimizer)
        bare._transformation, bare._form = self._transformation, copy.copy(self._form)
        bare._parameters = bare._form._parameters = copy.copy(self._parameters)
        bare._parameters.variables = [
            types.SimpleNamespace(_structure=variable._structure, _label=variable._label)
            for variable in self._parameters.variables
        ]
        return bare

    def _apply(self, local: Sequence[Any], update: Any) -> None:
        leaves, tree = jax.tree.flatten(update.args[0])
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, (jax.Array, np.ndarray))}
        static = {i: x for i, x in enumerate(leaves) if i not in traced}
        function = functools.partial(_next_values, tree, static, [x.dtype for x in traced.values()])
        extras = [to_bits(x) for x in traced.values()]
        extras += [] if self._scale is None else [self.loss_scale]
        form = Form(
            _pickled(function, "An extra argument of `apply_gradients`"),
            num_gradients=len(local),
            extras=tuple(map(bits_type, extras)),
        )
        tables = {i: g for i, g in enumerate(local) if isinstance(g, IndexedSlices)}
        lazy = tables if self._changes_only_rows(update, tables) else ()
        labels = {i: self._parameters.label(i) for i in tables}
        splitter = GradientSplitter(self._state._remote.owner, self._slots, form, labels, lazy)
        operands = [g.values if i in tables else g for i, g in enumerate(local)]
        operands += [g.indices for g in tables.values()] + extras
        changed = [*self._parameters.variables, *self._state_variables().values()]
        touched = {variable._remote.owner for variable in changed}
        self._state._storage.channel.write(splitter, operands, touched)
        for variable in changed:
            variable._refresh_mirror()

    def _changes_only_rows(self, update: Callable[..., Any], tables: dict[int, Any]) -> bool:
        """As under any strategy. It also shows a faulty update before a server gets it."""
        state = [x for v in self._state_variables().values() for x in v._storage.layouts]
        whole = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._parameters.layouts() + state]
        count = len(self._parameters.places)
        jax.eval_shape(update, *whole[:count], *whole)
        if not tables or sparse.accumulates(self._form.structure.treedef):
            return False
        held = [slot.parameter in tables for slot in self._slots]
        # The servers pad the rows, so the update has to hold for another length than the table's.
        rows = [
            x.update(shape=arrays.with_length(x.shape, 0, x.shape[0] + 1)) if is_table else x
            for x, is_table in zip(whole, held)
        ]
        flags = [False] * count + held
        return sparse.works_on_rows(update, whole[:count] + whole, rows[:count] + rows, flags)

    def _parcel_for(self, shipper: Shipper) -> Parcel:
        self._strategy._require_own(shipper, "The Optimizer")
        return self._parcel


def _slots(variable: Any) -> list[Slot]:
    if not isinstance(variable, ServerVariable):
        raise ValueError(
            f"{variable._label} is not on the parameter servers, so they cannot train it. Make it "
            "inside `with strategy.scope():`."
        )
    remote = variable._remote
    return [Slot(remote.owner, number, leaf, None) for number, leaf in enumerate(remote.leaves)]


def _pickled(value: Any, what: str) -> bytes:
    try:
        return pickle_code(value)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled, so the servers cannot run the update: {error} For a "
            "setting that changes, use a schedule or `optax.inject_hyperparams`."
        ) from error


def _rebuilt(fields: dict[str, Any]) -> ServerOptimizer:
    self = object.__new__(ServerOptimizer)
    vars(self).update(fields)
    return self


def _first_state(optimizer: Optimizer, _: Any, slots: list[Any], extras: Any) -> list[Any]:
    parameters = slots[: len(optimizer._parameters.places)]
    return list(map(to_bits, optimizer._form.initial_arrays(parameters)))


def _next_values(
    tree: Any,
    static: dict[int, Any],
    dtypes: Sequence[Any],
    optimizer: Optimizer,
    gradients: list[Any],
    slots: list[Any],
    extras: list[Any],
) -> list[Any]:
    traced = map(from_bits, extras, dtypes)
    leaves = [static[i] if i in static else next(traced) for i in range(tree.num_leaves)]
    if len(extras) > len(dtypes):
        # Another worker may have changed the loss scale since this one read it.
        gradients = [(g * (slots[-1] / extras[-1])).astype(g.dtype) for g in gradients]
    for i, x in enumerate(optimizer._form.types, start=len(gradients)):
        slots[i] = from_bits(slots[i], x.dtype)
    return list(map(to_bits, optimizer._update(tree.unflatten(leaves), *gradients, *slots)))
