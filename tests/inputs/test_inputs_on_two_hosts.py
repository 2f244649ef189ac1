"""What hosts find out about each other's batches. One job of real processes serves all tests."""

import collections
import itertools
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes():
    def job():
        strategy, host = rx.MultiWorkerMirroredStrategy(), jax.process_index()
        pair = collections.namedtuple("Pair", "x y")

        def own(batches, **options):
            return strategy.distribute_datasets_from_function(
                lambda _: batches, rx.InputOptions(**options)
            )

        def whole(dataset):
            return [jax.tree.map(np.ndarray.tolist, gathered(batch)) for batch in dataset]

        def gathered(batch):
            return jax.device_get(strategy.gather(batch, axis=0))

        def no_batches():
            dataset = own([{"pair": pair(np.array([1, 2]), np.ones((2, 1)))}] * (3 * host))
            return len(dataset), [tuple(batch["pair"]) for batch in whole(dataset)]

        def left_early():
            dataset = own(np.arange(40).reshape(40, 1) + 100 * host)
            seen = [whole(itertools.islice(dataset, 1)) for _ in range(3)]
            return seen, [t.name for t in threading.enumerate() if "prefetch" in t.name]

        def several_steps():
            sums = strategy.run_steps(jnp.sum, iter(own([np.ones(2)] * (5 + 4 * host))), 10)
            return strategy.reduce("sum", sums, axis=None).tolist()

        def other_contents():
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                whole(strategy.distribute_dataset([np.full(4, host)]))

        def drifting(even_batches):
            batches = np.zeros((5, 4, 20_000), np.float32)
            batches[3, 2] = host
            options = rx.InputOptions(even_batches=even_batches)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                steps = len(list(strategy.distribute_dataset(batches, options)))
            return steps, [str(each.message)[:32] for each in caught]

        cases = {
            "drifting": lambda: drifting(False),
            "drifting, promised even": lambda: drifting(True),
            "no batches": no_batches,
            "left early": left_early,
            "several steps": several_steps,
            "other contents": other_contents,
            "promised": lambda: whole(own([np.array([host])] * 2, even_batches=True)),
            "other lengths": lambda: whole(own([np.full(1 + host, host)] * 2)),
            "other counts": lambda: whole(strategy.distribute_dataset([np.ones(4)] * (1 + host))),
            "other keys": lambda: whole(own([{"ab"[host]: np.ones(1)}])),
            "other dtypes": lambda: whole(own([np.ones(1, "fi"[host])] * 2)),
        }
        found = {}
        for name, case in cases.items():
            try:
                found[name] = case()
            except (ValueError, UserWarning) as error:
                found[name] = f"{type(error).__name__}: {error}"
        return found

    return rx.launch(job, workers=2, devices_per_worker=2)


@pytest.mark.parametrize(
    "case, want",
    [
        ("no batches", (2, [([1, 2, 1, 2], [[1.0]] * 4), ([1, 2], [[1.0]] * 2)])),
        ("left early", ([[[0, 1, 100, 101]]] * 3, [])),
        ("several steps", [8, 8, 6, 4, 2]),
        ("drifting", (5, ["The hosts' global batches differ"])),
        ("drifting, promised even", (5, ["The hosts' global batches differ"])),
        ("promised", [[0, 0, 1, 1]]),
        ("other lengths", [[0, 0, 1, 1, 1, 1]]),
    ],
)
def test_both_hosts_get_the_same(outcomes, case, want):
    assert [found[case] for found in outcomes] == [want, want]


@pytest.mark.parametrize(
    "case, words",
    [
        ("other contents", "UserWarning: The hosts' global batches differ"),
        ("other counts", "host 0 has no more batches where host 1 has float32[4]"),
        ("other keys", "it has batch['b'] and lacks batch['a']"),
        ("other dtypes", "float32[1] and int32[1]"),
    ],
)
def test_both_hosts_name_a_difference(outcomes, case, words):
    assert all(words in found[case] for found in outcomes)
