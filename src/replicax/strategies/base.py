"""`Strategy`: all that the strategies share."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import jax
from jax.sharding import PartitionSpec

from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.context import (
    ContextFields,
    StrategyInScope,
    current,
    entered,
    entered_for_tracing,
)
from replicax.core.counts import require_count
from replicax.core.enums import ReduceOp
from replicax.core.mesh import AxisName, ReplicaMesh
from replicax.core.trees import describe_tree
from replicax.core.values import PerReplica, ValueContext, per_replica_from, with_own_memory
from replicax.cross_replica import combining
from replicax.inputs.dataset import DistributedDataset, from_function, from_global_batches
from replicax.inputs.options import InputContext, InputOptions
from replicax.strategies import merge_values, results
from replicax.strategies.extended import StrategyExtended
from replicax.strategies.jit import JitOptions, check_batch_spec, jit_step
from replicax.strategies.jit_loops import jit_step_of, run_jit_steps
from replicax.strategies.replica_context import ReplicaContext, require_argument_list
from replicax.strategies.steps import run_steps, stack_results
from replicax.strategies.views import strategy_html
from replicax.tracing.arguments import Arguments
from replicax.tracing.cache import NOT_REPEATED, ProgramCache
from replicax.tracing.global_view.arguments import Selection
from replicax.tracing.program import Program
from replicax.tracing.step import build_step
from replicax.variables import placed_trees
from replicax.variables.buffers import BufferStorage
from replicax.variables.owner import VariableOwner
from replicax.variables.partitioners import AnyPartitioner, report_unused_rules, require_partitioner

if TYPE_CHECKING:
    from replicax.cluster.resolvers import ClusterResolver

_P = ParamSpec("_P")
_R = TypeVar("_R")
_reduce_op = functools.cache(ReduceOp)
_KNOWN_SUM = ReduceOp.SUM, None, None  # With no axis, and outside any trace.


class Scope:
    """What `Strategy.scope()` returns. It restores what it found."""

    def __init__(self, strategy: "Strategy") -> None:
        self._strategy = strategy
        self._found: list[tuple[StrategyInScope | None, bool]] = []

    def __enter__(self) -> "Strategy":
        self._strategy._require_cross_replica("scope")
        self._found.append((current.strategy, current.in_scope))
        current.strategy, current.in_scope = self._strategy._as_current, True
        return self._strategy

    def __exit__(self, *exception: object) -> None:
        current.strategy, current.in_scope = self._found.pop()
        if not current.in_scope and not any(exception):
            report_unused_rules(self._strategy._variable_partitioner)


class Strategy(VariableOwner):
    """Says where replicas run and Variables live. Make one of its subclasses."""

    _has_copy_per_replica = True
    _first_key_stream = 0  # Keeps the random keys of independent workers apart.

    def __init__(
        self,
        replicas: ReplicaMesh | None = None,
        *,
        variable_partitioner: AnyPartitioner | None = None,
        cluster_resolver: "ClusterResolver | None" = None,
    ) -> None:
        if type(self) is Strategy and not isinstance(replicas, ReplicaMesh):
            raise TypeError(
                "`Strategy` is a base class. Make an `rx.MirroredStrategy()` or its kin."
            )
        require_partitioner(variable_partitioner, "variable_partitioner")
        super().__init__(variable_partitioner)
        self._own_replicas = replicas
        self._cluster_resolver = cluster_resolver
        self._programs = ProgramCache(by_shape_set=True)
        self._loops = ProgramCache()
        self._global_programs = ProgramCache()

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, on all hosts."""
        return self._group.size

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """The devices, as a JAX mesh."""
        return self._replicas.given_mesh

    @property
    def axis_name(self) -> AxisName:
        """The axis of `mesh` that counts replicas."""
        return self._group.axis_name

    @property
    def cluster_resolver(self) -> "ClusterResolver | None":
        """What describes the cluster; None on one host."""
        return self._cluster_resolver

    @property
    def is_chief(self) -> bool:
        """True in one process of a job, which is the one to print and to write logs."""
        return self._is_chief

    @property
    def extended(self) -> StrategyExtended:
        """TensorFlow's lower-level methods."""
        return StrategyExtended(self)

    @property
    def _replicas(self) -> ReplicaMesh:
        replicas, relocation = self._own_replicas, current.relocation
        assert replicas is not None
        return relocation.target if relocation and relocation.source is replicas else replicas

    @property
    def _variable_replicas(self) -> ReplicaMesh:
        return self._replicas

    @property
    def _group(self) -> Group:
        if current.global_view and current.strategy is self:
            return Group(self._replicas.axis_name, 1, 1)
        return Group.of(self._replicas)

    @property
    def _is_chief(self) -> bool:
        return self._replicas.hosts.index == 0

    @property
    def _as_current(self) -> "Strategy | None":
        return self

    def _require_cross_replica(self, caller: str) -> None:
        if current.replica is not None:
            raise RuntimeError(
                f"`{caller}` needs a cross-replica context, but is called inside a step. Call it "
                "outside `strategy.run`. Inside, use the collectives of "
                "`rx.get_replica_context()`, or its `merge_call`."
            )
        if current.strategy is not None and current.strategy is not self:
            leave = "Leave that scope" if current.in_scope else "Call `rx.set_strategy(None)`"
            raise RuntimeError(
                f"`{caller}` of {self!r} is called while another strategy, {current.strategy!r}, "
                f"is current. {leave} first."
            )

    def scope(self) -> Scope:
        """Returns a context in which new Variables, Optimizers and KeyStreams use this strategy."""
        return Scope(self)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        options: object = None,
    ) -> Any:
        """Runs `fn` on every replica, as one compiled program. On several hosts, all must call it.

        Args:
            fn: The step. As under `jax.jit`, its Python code runs once for each set of shapes.
            args: A `PerReplica` gives each replica its own value, and anything else goes whole to
                all. Arrays, ints and floats are traced; other hashable arguments are static.
            kwargs: Keyword arguments, treated likewise.
            options: TensorFlow's `RunOptions`. They are accepted and change nothing.

        Returns:
            What `fn` returns, with each array as a `PerReplica`, or plain if there is one replica.
            The call does not wait for the devices.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
        >>> x = strategy.distribute_values_from_function(lambda c: c.replica_id_in_sync_group + 1)
        >>> [int(y) for y in strategy.local_results(strategy.run(lambda x: 10 * x, args=(x,)))]
        [10, 20]
        """
        if type(args) is not tuple:
            require_argument_list(args)
            args = tuple(args)
        if current.replica is not None or current.strategy not in (None, self):
            self._require_cross_replica("run")
        if current.merging:
            return self._run_in_merge_call(fn, args, kwargs)
        if not kwargs and (result := self._programs.repeat(fn, args)) is not NOT_REPEATED:
            return result
        arguments = Arguments(args, kwargs)
        if self._runs_eagerly():
            from replicax.tracing.eager.step import EagerStep

            result = EagerStep(self._replicas, self._step_context).run(fn, arguments)
        else:
            result = self._program(fn, arguments).call(arguments)
        return arguments.with_columns(result) if arguments.has_columns else result

    def _runs_eagerly(self) -> bool:
        """Whether a step's Python code is to run on real arrays, for debugging."""
        return jax_compat.is_jit_disabled() and current.trace_state is None

    def run_steps(self, fn: Callable[[Any], Any], iterator: Iterator[Any], steps: int) -> Any:
        """Runs `fn(next(iterator))` several times, in a loop inside one compiled program.

        Args:
            fn: The step, which takes one batch.
            iterator: Gives the batches. If it has none left, `StopIteration` is raised.
            steps: The number of steps, unless the data ends first.

        Returns:
            Each replica's results, stacked on a new first axis.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
        >>> batches = iter(strategy.distribute_dataset([np.arange(4), np.arange(4), np.arange(3)]))
        >>> strategy.reduce("sum", strategy.run_steps(jnp.sum, batches, 5), axis=None).tolist()
        [6, 6, 3]
        """
        self._require_cross_replica("run_steps")
        steps = require_count("steps", steps, 1)
        if not isinstance(iterator, Iterator):
            raise TypeError(
                f"`run_steps` needs an iterator, but got a {type(iterator).__name__}. Make one "
                "with `iter(dataset)`, once, and pass it to each call."
            )
        if (step := jit_step_of(fn)) is not None:
            return run_jit_steps(step, fn, iterator, steps)
        if self._runs_eagerly():
            return stack_results([self.run(fn, (x,)) for x in itertools.islice(iterator, steps)])
        return run_steps(fn, iterator, steps, self._program, self._loops)

    @overload
    def jit(self, fn: Callable[_P, _R], **options: Any) -> Callable[_P, _R]: ...
    @overload
    def jit(self, **options: Any) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
    def jit(  # type: ignore[misc]
        self,
        fn: Callable[..., Any] | None = None,
        *,
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
        donate_argnums: int | Iterable[int] = (),
        donate_argnames: str | Iterable[str] = (),
        batch_spec: PartitionSpec | None = None,
    ) -> Any:
        """Compiles a step that was written for one device, to run on all. Also a decorator.

        Use it in place of `jax.jit`, `nnx.jit` or `eqx.filter_jit`. The step sees a distributed
        batch as whole arrays of its true rows. NNX objects among the arguments are updated in
        place. State comes out sharded as it went in, and other results are whole on every host.
        On several hosts, all must call the step.

        Args:
            fn: The step.
            static_argnums: Positions of arguments that are hashable settings, as in `jax.jit`.
            static_argnames: The same, by name.
            donate_argnums: Positions of arguments whose memory the results may take over.
            donate_argnames: The same, by name.
            batch_spec: How batches lie on the mesh, such as `P("data", "sequence")`. By default
                their rows lie along the replicas.

        Returns:
            The compiled step.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
        >>> (batch,) = strategy.distribute_dataset([np.array([1.0, 2.0, 6.0])])
        >>> float(strategy.jit(jnp.mean)(batch))
        3.0
        """
        if batch_spec is not None:
            check_batch_spec(batch_spec, self._replicas)

        def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
            if not callable(fn):
                raise TypeError(f"`jit` needs a function, but got {fn!r:.80}. Do not call it.")
            static = Selection.of(fn, "static", static_argnums, static_argnames)
            donated = Selection.of(fn, "donate", donate_argnums, donate_argnames)
            return jit_step(self, fn, JitOptions(static, donated, batch_spec))

        return decorate if fn is None else decorate(fn)

    def place(self, tree_or_function: Any) -> Any:
        """Lays out a model or an optimizer's state by the strategy's partitioner, for `jit`.

        An optimizer's state follows its parameters. Shardings and Flax annotations that arrays
        come with are kept. On several hosts, all must call it, and they get the chief's values.

        Args:
            tree_or_function: A pytree, an NNX object, or a function of no arguments that makes
                one. From a function, each device computes only its own shards.
                `jax.ShapeDtypeStruct`s stay abstract, and get a sharding for `rx.explain`.

        Returns:
            The same tree with new arrays. NNX objects are updated in place.

        >>> strategy = rx.MirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())
        >>> params = strategy.place(lambda: {"w": jnp.ones((3, 16))})
        >>> params["w"].addressable_shards[0].data.shape
        (3, 2)
        """
        self._require_cross_replica("place")
        if current.trace_state is not None:
            raise RuntimeError("`place` is called inside an `rx.function`. Call it beforehand.")
        return placed_trees.place(tree_or_function, self._variable_partitioner, self._replicas)

    def _global_context(self) -> ContextFields:
        with entered(strategy=self._as_current, global_view=True):
            return {**self._step_context(), "global_view": True}

    def _program(self, fn: Callable[..., Any], arguments: Arguments) -> Program:
        return self._programs.program(fn, arguments, self._build_program)

    def _build_program(self, fn: Callable[..., Any], arguments: Arguments) -> Program:
        return build_step(fn, arguments, self._replicas, self._step_context)

    def _step_context(self) -> ContextFields:
        report_unused_rules(self._variable_partitioner)  # For a scope that is never left.
        return {
            "strategy": self._as_current,
            "in_scope": True,
            "replica": ReplicaContext(self),
            "merging": False,
            "update_device": None,
        }

    def _run_in_merge_call(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None
    ) -> Any:
        args, kwargs = merge_values.to_replica((args, kwargs or {}))
        with entered_for_tracing(**self._step_context()):
            return merge_values.to_cross_replica(fn(*args, **kwargs), self._group)

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | None = None) -> Any:
        """Returns the replicas' values combined into one. On several hosts, all must call it.

        Args:
            reduce_op: "sum", "mean", "min", "max" or "prod".
            value: A `PerReplica`, or a pytree of them.
            axis: An axis to reduce along as well. The mean then weighs replicas by their rows.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
        >>> (rows,) = strategy.distribute_dataset([np.array([1.0, 2.0, 6.0])])
        >>> float(strategy.reduce("mean", rows, axis=0))
        3.0
        """
        if current.replica is not None or current.strategy not in (None, self):
            self._require_cross_replica("reduce")
        op = _reduce_op(reduce_op) if type(reduce_op) is str else ReduceOp(reduce_op)
        if axis is not None and type(axis) is not int:
            axis = arrays.checked_int(axis, "reduce")
        if type(value) is PerReplica:
            spec = value._spec
            if spec.replicas is not self._own_replicas or current.relocation:
                spec = spec.on(self._replicas)
            elif value._sum is not None and (op, axis, current.trace_state) == _KNOWN_SUM:
                return combining.known_sum(value)
            reducer = spec.programs.get((op, axis)) or combining.reducer(spec, op, axis)
            return reducer(value._array)
        return results.reduce(self, op, value, axis)

    def gather(self, value: Any, axis: int, *, pad_value: float | None = None) -> Any:
        """Returns the replicas' values concatenated. On several hosts, all must call it.

        Args:
            value: A `PerReplica`, or a pytree of them.
            axis: The axis to concatenate along. The replicas' lengths may differ on it.
            pad_value: Lets them differ on the other axes too, which it pads to the longest.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
        >>> (tokens,) = strategy.distribute_datasets_from_function(lambda _: [[[1, 2]], [[3]]])
        >>> strategy.gather(tokens, axis=0, pad_value=-1).tolist()
        [[1, 2], [3, -1]]
        """
        self._require_cross_replica("gather")
        return results.gather(self, value, axis, pad_value)

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """Returns `value` as each replica of this process holds it.

        Args:
            value: A distributed value, a Variable or a pytree of them. A plain one gives a 1-tuple.
        """
        return results.local_results(value)

    def distribute_values_from_function(self, value_fn: Callable[[ValueContext], Any]) -> Any:
        """Returns what `value_fn` gives for each replica, with each array as a `PerReplica`.

        Args:
            value_fn: Called with the `ValueContext` of each local replica. The shapes may differ.
        """
        self._require_cross_replica("distribute_values_from_function")
        replicas = self._replicas
        contexts = (ValueContext(i, replicas.size) for i in replicas.local_devices)
        values = [with_own_memory(value_fn(context)) for context in contexts]
        # An empty list is an array of no rows if another replica has numbers there.
        has_peers = replicas.hosts.count > 1

        def is_array(node: object) -> bool:
            return arrays.is_number_list(node) or (has_peers and type(node) is list and not node)

        flat = (jax.tree.flatten_with_path(value, is_array) for value in values)
        paths, tree = max(flat, key=lambda found: len(found[0]))
        if has_peers:
            replicas.hosts.announce(f"distribute values {describe_tree(tree, ['*'] * len(paths))}")
        try:
            columns = list(zip(*map(tree.flatten_up_to, values)))
        except ValueError as error:
            raise ValueError(
                f"The value function must return the same structure for each replica. {error}"
            ) from None
        return tree.unflatten(
            self._distributed(column, f"The function's value{jax.tree_util.keystr(path)}")
            for (path, _), column in zip(paths, columns)
        )

    def _distributed(self, values: Sequence[Any], what: str) -> Any:
        replicas = self._replicas
        if all(isinstance(value, str) and value == values[0] for value in values):
            return values[0]
        if replicas.size > 1:
            return per_replica_from(replicas, values, what)
        return replicas.place(arrays.as_array(values[0], what), replicas.replicated)

    def distribute_dataset(
        self,
        dataset: Iterable[Any],
        options: InputOptions | None = None,
        *,
        drop_remainder: bool = False,
    ) -> DistributedDataset:
        """Returns a dataset that splits each batch over the replicas, by rows.

        Rows are split in order and as evenly as possible, and none is lost or repeated.

        Args:
            dataset: Any iterable of pytrees of arrays. All hosts must read the same batches.
            options: How batches are read ahead and placed.
            drop_remainder: Leaves out batches that are shorter than the first.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:3])
        >>> (batch,) = strategy.distribute_dataset([np.arange(4)])
        >>> [rows.tolist() for rows in strategy.local_results(batch)]
        [[0, 1], [2], [3]]
        """
        self._require_cross_replica("distribute_dataset")
        return from_global_batches(self._replicas, dataset, options, drop_remainder)

    def distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[InputContext], Iterable[Any]],
        options: InputOptions | None = None,
    ) -> DistributedDataset:
        """Returns a dataset that gives each of this host's replicas a whole batch in turn.

        Replicas and hosts that run out take part with no rows until all have finished.

        Args:
            dataset_fn: Makes this host's iterable of batches from an `InputContext`.
            options: How batches are read ahead and placed.

        >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
        >>> dataset = strategy.distribute_datasets_from_function(lambda _: [np.ones(3)] * 3)
        >>> [[len(rows) for rows in strategy.local_results(batch)] for batch in dataset]
        [[3, 3], [3, 0]]
        """
        self._require_cross_replica("distribute_datasets_from_function")
        return from_function(self._replicas, dataset_fn, options)

    def __repr__(self) -> str:
        count = self.num_replicas_in_sync
        where = self._replicas.platform.upper()
        return f"{type(self).__name__}({count} replica{'s' * (count != 1)} on {where})"

    def _repr_html_(self) -> str | None:
        if self._own_replicas is None:  # Looking for its devices would start JAX.
            return None
        storages = [s for s in self._live_storages() if isinstance(s, BufferStorage)]
        return strategy_html(type(self).__name__, self._replicas, storages, self._parameter_device)

    experimental_local_results = local_results
    experimental_distribute_dataset = distribute_dataset
    experimental_distribute_datasets_from_function = distribute_datasets_from_function
    experimental_distribute_values_from_function = distribute_values_from_function
