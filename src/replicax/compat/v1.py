"""`StrategyV1` and `StrategyExtendedV1`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from replicax.compat.numpy_dataset import NumpyDataset
from replicax.core.context import current
from replicax.core.devices import Device
from replicax.core.enums import ReduceOp
from replicax.inputs.options import InputContext, InputOptions, InputReplicationMode
from replicax.strategies.base import Strategy
from replicax.strategies.context import get_strategy
from replicax.strategies.extended import StrategyExtended


def _unwrapped(strategy: object) -> Strategy:
    found = get_strategy() if strategy is None else getattr(strategy, "_strategy", strategy)
    if not isinstance(found, Strategy):
        raise TypeError(f"Pass a strategy, such as `rx.MirroredStrategy()`, not {strategy!r:.80}.")
    return found


class InputIterator(Iterator[Any]):
    """A distributed iterator that `initialize` starts again. It needs no first `initialize`."""

    def __init__(self, dataset: Iterable[Any]) -> None:
        self._dataset = dataset
        self._iterator: Any = None

    def initialize(self) -> list[Any]:
        self._iterator = None
        return []

    def _started(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._dataset)
        return self._iterator

    def __next__(self) -> Any:
        return next(self._started())

    def get_next(self) -> Any:
        return self._started().get_next()

    def get_next_as_optional(self) -> Any:
        return self._started().get_next_as_optional()


class StrategyV1:
    """A strategy with TensorFlow 1's methods added.

    Args:
        strategy: The strategy to view, by default the current one.

    >>> v1 = rx.compat.StrategyV1(rx.MirroredStrategy(jax.devices()[:2]))
    >>> iterator = v1.make_dataset_iterator([np.arange(4)])
    >>> [int(x) for x in v1.unwrap(v1.experimental_run(jnp.sum, iterator))]
    [1, 5]
    """

    def __init__(self, strategy: Strategy | None = None) -> None:
        self._strategy = _unwrapped(strategy)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_strategy"), name)

    @property
    def extended(self) -> "StrategyExtendedV1":
        """The strategy's `extended`, with TensorFlow 1's methods added."""
        return StrategyExtendedV1(self._strategy)

    def make_dataset_iterator(self, dataset: Iterable[Any]) -> InputIterator:
        """Returns an iterator over `distribute_dataset(dataset)`.

        Args:
            dataset: An iterable of global batches.
        """
        return InputIterator(self._strategy.distribute_dataset(dataset))

    def make_input_fn_iterator(
        self,
        input_fn: Callable[[InputContext], Iterable[Any]],
        replication_mode: InputReplicationMode | str = InputReplicationMode.PER_WORKER,
    ) -> InputIterator:
        """Returns an iterator over `distribute_datasets_from_function(input_fn)`.

        Args:
            input_fn: Makes a dataset of per-replica batches from an `InputContext`.
            replication_mode: As in `InputOptions`.
        """
        options = InputOptions(replication_mode=replication_mode)
        return InputIterator(self._strategy.distribute_datasets_from_function(input_fn, options))

    def experimental_run(
        self, fn: Callable[..., Any], input_iterator: Iterator[Any] | None = None
    ) -> Any:
        """Returns the result of `run` for the next batch.

        Args:
            fn: The step.
            input_iterator: Gives the batch. Without it, `fn` gets no argument.
        """
        return self._strategy.run(fn, () if input_iterator is None else (next(input_iterator),))

    def experimental_make_numpy_dataset(
        self, numpy_input: Any, session: object = None
    ) -> NumpyDataset:
        """Returns a dataset of rows. Call its `batch` before distributing it.

        Args:
            numpy_input: A pytree of arrays with the same number of rows.
            session: Ignored.
        """
        return NumpyDataset.of_rows(numpy_input)

    def unwrap(self, value: Any) -> tuple[Any, ...]:
        """Returns `local_results(value)`.

        Args:
            value: A result of `run`.
        """
        return self._strategy.local_results(value)

    def group(self, value: Any, name: str | None = None) -> Any:
        """Returns `value` once it is computed on every local replica.

        Args:
            value: A result of `run`.
            name: Ignored.
        """
        if current.trace_state is None:
            jax.block_until_ready(self.unwrap(value))
        return value

    make_numpy_dataset = experimental_make_numpy_dataset

    def __repr__(self) -> str:
        return f"StrategyV1({self._strategy!r})"


class MultiStepContext:
    """Collects outputs in `experimental_run_steps_on_iterator`."""

    run_op = None  # The steps have run by the time that this is returned.

    def __init__(self, strategy: Strategy, initial: dict[str, Any]) -> None:
        self._strategy = strategy
        self.last_step_outputs = dict(initial)
        self.non_tensor_outputs: dict[str, Any] = {}

    def set_last_step_output(
        self, name: str, output: Any, reduce_op: ReduceOp | str | None = None
    ) -> None:
        """Keeps `output`, reduced over replicas if `reduce_op` is given."""
        if current.in_step:
            raise RuntimeError(
                "`set_last_step_output` is called inside a step, whose Python code runs only once. "
                "Return the value from `strategy.run`, and set the output after it."
            )
        if reduce_op is not None:
            output = self._strategy.reduce(reduce_op, output, axis=None)
        self.last_step_outputs[name] = output

    def set_non_tensor_output(self, name: str, output: Any) -> None:
        self.non_tensor_outputs[name] = output


class StrategyExtendedV1(StrategyExtended):
    """`strategy.extended` with TensorFlow 1's methods added.

    Args:
        container_strategy: The strategy to view, by default the current one.
    """

    def __init__(self, container_strategy: Strategy | StrategyV1 | None = None) -> None:
        super().__init__(_unwrapped(container_strategy))

    def non_slot_devices(self, var_list: Sequence[Any]) -> tuple[Device, ...]:
        """Returns the devices for an optimizer's own Variables, such as its step count.

        Args:
            var_list: Ignored.
        """
        return self.parameter_devices

    def update_non_slot(
        self,
        colocate_with: Any,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        group: bool = True,
    ) -> Any:
        """Returns `fn(*args, **kwargs)`, whose writes reach every copy once, unaggregated.

        Args:
            colocate_with: What `non_slot_devices` returned.
            fn: Writes to Variables.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            group: With False, the result is a list with an entry for each local replica.
        """
        self._strategy._require_cross_replica("update_non_slot")
        result = self._update_once(self._devices_of(colocate_with)[0], fn, args, kwargs)
        return result if group else list(self._strategy.local_results(result))

    def experimental_run_steps_on_iterator(
        self,
        fn: Callable[[MultiStepContext, Any], Any],
        iterator: Iterator[Any],
        iterations: int = 1,
        initial_loop_values: dict[str, Any] | None = None,
    ) -> MultiStepContext:
        """Runs steps in a Python loop. `strategy.run_steps` puts them into one program instead.

        Args:
            fn: Called in the scope as `fn(context, batch)`.
            iterator: Gives the batches.
            iterations: The number of calls, unless the data ends first.
            initial_loop_values: What `context.last_step_outputs` starts with.

        Returns:
            The context, with the outputs that `fn` set.
        """
        context = MultiStepContext(self._strategy, initial_loop_values or {})
        with self._strategy.scope():
            for _, batch in zip(range(iterations), iterator):
                fn(context, batch)
        return context

    run_steps_on_iterator = experimental_run_steps_on_iterator
    make_numpy_dataset = experimental_make_numpy_dataset = StrategyV1.make_numpy_dataset
