"""The update back end of the synchronous strategies, whose state lies on the replicas."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from replicax.core import arrays
from replicax.training.optimizer import closures
from replicax.training.optimizer.backend import UpdateBackend, UpdateRequest
from replicax.training.optimizer.update import apply_update
from replicax.variables import conversions
from replicax.variables.device_storage import DeviceStorage
from replicax.variables.owner import current_owner
from replicax.variables.pack_sharing import share_packs
from replicax.variables.storage import state_lock
from replicax.variables.variable import Variable


class DeviceUpdateBackend(UpdateBackend):
    """Makes the state on the devices: at once, or at its first use if parameters have no value."""

    def __init__(self, request: UpdateRequest) -> None:
        self._request = request
        owner, parameters, form = current_owner(), request.parameters, request.form
        plan = functools.partial(form.plan, request.shard_state)
        storage = owner._empty_storage("Variable 'optimizer state'", plan)
        self.state = Variable._over(owner, "optimizer state", form.structure, storage)
        sources = parameters.device_storages()

        def compute() -> list[jax.Array]:
            with state_lock:
                padded = parameters.select([_padded(source, storage) for source in sources])
                state = conversions.computed(from_padded, storage, padded)
                share_packs(sources, is_trained=True)
                return state

        def from_padded(padded: Sequence[Any]) -> list[Any]:
            shapes = (layout.shape for layout in parameters.layouts())
            return request.rule.initial_state(list(map(arrays.crop_to, padded, shapes)))

        if all(source.has_value for source in sources):
            storage.set_arrays(compute())
        else:
            storage.deferred = compute

    def apply(self, gradients: Sequence[Any], extra_args: dict[str, Any]) -> None:
        request = self._request
        storages = [v._storage for v in (self.state, *request.bookkeeping)]
        update = functools.partial(request.rule, closures.as_on_one_device(extra_args))
        apply_update(
            update, gradients, request.parameters, request.form, storages, request.wire_dtype
        )


def _padded(source: DeviceStorage, state: DeviceStorage) -> list[jax.Array]:
    """A parameter's arrays on the state's devices, with nothing gathered."""
    source.require_value()
    if source.replicas is not None:
        pairs = zip(source.arrays, source.layouts)
        return [conversions.padded_view(x, layout, source.replicas) for x, layout in pairs]
    if state.replicas is not None:
        return source.buffers_to_read(state.replicas)
    return jax.device_put(source.arrays, state.home or jax.local_devices()[0])
