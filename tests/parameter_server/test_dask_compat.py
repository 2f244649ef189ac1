"""What `dask_compat` assumes of Dask's internals. A failure names what a new version changed."""

import asyncio
import contextlib
import inspect
import threading

import dask
import distributed.utils
import numpy as np
import psutil
import pytest
from distributed import Scheduler, Security, Worker

from replicax.parameter_server.engine import dask_compat

LOOPBACK = "tcp://127.0.0.1"


async def echo(request):
    return dask_compat.pack(request)


class Listener(dask_compat.DaskWorker):
    def __init__(self, scheduler):
        self.notices, self.urls, self.closings = asyncio.Queue(), [], 0
        super().__init__(
            echo, self.urls.append, scheduler_ip=scheduler.address, host=LOOPBACK, name="worker 0"
        )

    async def take_notice(self, session, notice):
        self.notices.put_nowait((session, notice))

    async def before_closing(self):
        self.closings += 1


@contextlib.asynccontextmanager
async def scheduler_and_worker():
    async with (
        asyncio.timeout(60),
        dask_compat.DaskScheduler(echo, host=LOOPBACK, port=0) as scheduler,
        Listener(scheduler) as worker,
    ):
        yield scheduler, worker


def run(coroutine):
    with dask_compat.using_dask():
        asyncio.run(coroutine)


def listening_ports():
    sockets = psutil.Process().net_connections()
    return {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("name", dask_compat._SETTINGS)
def test_each_setting_exists(name):
    dask.config.get(name)  # Dask would accept an unknown name, and ignore it.


def test_what_is_overridden_or_replaced_exists():
    assert inspect.isfunction(Scheduler.start_http_server)
    assert inspect.isfunction(Worker.start_http_server)
    assert {"timeout", "executor_wait", "reason"} <= set(inspect.signature(Worker.close).parameters)

    async def check():
        async with Scheduler(host=LOOPBACK, port=0, dashboard_address="127.0.0.1:0") as plain:
            assert plain.handlers["register-worker"] == plain.add_worker
            assert plain.periodic_callbacks["worker-ttl"].callback == plain.check_worker_ttl

    run(check())


def test_nodes_open_one_port_each_and_answer_rpcs_and_notices():
    async def check():
        before = listening_ports()
        async with scheduler_and_worker() as (scheduler, worker):
            assert listening_ports() - before == {scheduler.port, worker.port}
            assert worker.urls == [worker.address]
            assert scheduler.allowed_failures == dask_compat.MAX_LOST_WORKERS - 1

            connections = await dask_compat.RpcConnections(Security(), "client")
            arrays = [np.arange(3), np.arange(100_000)]
            assert len(dask_compat.pack(arrays).frames) == 1
            for node in (scheduler, worker):
                np.testing.assert_equal(await connections.send(node.address, arrays), arrays)
            await connections.abort()

            scheduler.notify_workers("session", b"notice")
            assert await worker.notices.get() == ("session", b"notice")

    run(check())


def test_the_intervals_that_are_shortened_exist():
    async def check():
        async with scheduler_and_worker() as (scheduler, worker):
            stream = scheduler.stream_comms[worker.address]
            usual = stream.interval
            scheduler.send_promptly_to(worker.address)
            client = dask_compat.new_client(scheduler.address, Security())
            await dask_compat.start_client(client)
            assert type(client.scheduler_comm) is type(stream)
            assert client.scheduler_comm.interval == stream.interval < usual
            await client.close()

    run(check())


def test_a_worker_replaces_its_namesake_and_a_silent_one_is_dropped():
    async def check():
        async with scheduler_and_worker() as (scheduler, _), Listener(scheduler) as second:
            assert list(scheduler.workers) == [second.address]
            scheduler.set_worker_ttl(20)  # Dask's default is 5 minutes.
            second.periodic_callbacks["heartbeat"].stop()
            while state := scheduler.workers.get(second.address):
                state.last_seen = min(state.last_seen, distributed.metrics.time() - 30)
                await asyncio.sleep(0.02)

    run(check())


def test_a_worker_closes_once_even_if_its_first_caller_is_cancelled():
    async def check():
        async with scheduler_and_worker() as (_, worker):
            first = asyncio.create_task(worker.close())
            await asyncio.sleep(0)
            first.cancel()
            await worker.finished()
        assert worker.closings == 1

    run(check())


def test_the_last_user_ends_dasks_offload_thread(monkeypatch):
    monkeypatch.setattr(dask_compat, "_threads_using_dask", set())
    with dask_compat.using_dask():
        thread = asyncio.run(distributed.utils.offload(threading.current_thread))
        assert thread.is_alive()
    assert not thread.is_alive()
    with dask_compat.using_dask():
        assert asyncio.run(distributed.utils.offload(abs, -1)) == 1
