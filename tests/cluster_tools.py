"""Helpers for the tests of parameter servers. Workers import this module too."""

import os
import time

import replicax as rx


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


def first_time(path):
    """True for exactly one caller, in whichever process."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def on_each_worker(coordinator, fn, folder, *args):
    """Runs `fn` once on every worker, by making the calls wait for each other."""
    count = coordinator.strategy.cluster_resolver.cluster_spec().num_tasks("worker")
    # With fewer workers, two of the calls could share a batch, and would wait for ever.
    membership = coordinator.strategy._session.membership
    wait_until(lambda: len(membership.live_workers()) == count)
    folder = folder / f"meeting-{len(list(folder.iterdir()))}"
    folder.mkdir()

    def meet(*args):
        (folder / str(rx.get_current_worker_index())).touch()
        wait_until(lambda: len(list(folder.iterdir())) == count)
        return rx.get_current_worker_index(), fn(*args)

    results = dict(coordinator.fetch([coordinator.schedule(meet, args) for _ in range(count)]))
    return [results[index] for index in range(count)]


def on_each_server(strategy, fn):
    """`fn(store)` from each parameter server."""
    servers = strategy._session.servers
    return [result for (result,) in servers.execute(dict.fromkeys(range(len(servers)), (fn,)))]


def elements_by_server(strategy):
    return on_each_server(strategy, lambda store: sum(store.sizes().values()))
