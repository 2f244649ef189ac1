"""Saving, pruning, killing and restoring against an S3 server and a GCS emulator on 127.0.0.1."""

import os
import signal
import subprocess
import sys
import urllib.request

import jax
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow

URLS = ["s3://bucket/runs/a", "gs://bucket/runs/a"]
SERVERS = """
import logging, sys
from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer
logging.disable(logging.ERROR)
s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
s3.start()
gcs = create_server("127.0.0.1", 0, in_memory=True, default_bucket="bucket")
gcs.start()
gcs._api._httpd.socket.listen(128)
print(s3.get_host_and_port()[1], gcs._api._httpd.server_port, flush=True)
sys.stdin.read()
gcs.stop()
"""


@pytest.fixture(scope="module", autouse=True)
def servers():
    """Every client gets static or no credentials and an endpoint, and may ask no metadata host."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "TENSORSTORE_GCS_BACKEND": "gcs",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", SERVERS], **pipes) as process:
            s3, gcs = (f"127.0.0.1:{port}" for port in process.stdout.readline().split())
            patch.setenv("AWS_ENDPOINT_URL", f"http://{s3}")
            patch.setenv("STORAGE_EMULATOR_HOST", f"http://{gcs}")
            patch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://{gcs}")
            patch.setenv("GCE_METADATA_ROOT", gcs)
            request = urllib.request.Request(f"http://{s3}/bucket", method="PUT")
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
            yield


@pytest.mark.parametrize("url", URLS)
def test_one_host_saves_prunes_and_goes_back(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    w, url = rx.Variable(np.zeros(3, "f")), f"{url} é"
    manager, evaluator = (rx.CheckpointManager(url, {"w": w}, max_to_keep=2) for _ in range(2))
    assert evaluator.restore() is None
    for step in (1, 2, 3):
        w.assign(np.full(3, step))
        manager.save(step)
        assert evaluator.latest_step() == step
    manager.restore(2)
    manager.save(3)
    w.assign(np.zeros(3))
    assert (evaluator.all_steps(), evaluator.restore(), w.numpy().tolist()) == ([2, 3], 3, [2] * 3)
    assert len(manager._folder.store.folders()) == 2 and not os.listdir()
    with pytest.raises(OSError, match="bucket's name"):
        rx.CheckpointManager(url.replace("bucket", "absent"), {"w": w}).restore()


def test_two_hosts_are_killed_while_saving_and_one_goes_on():
    def job():
        import threading

        from replicax.checkpoints.draft import Draft

        with rx.MultiWorkerMirroredStrategy().scope():
            w = rx.Variable(np.zeros(5, "f"), partitioner=rx.FixedShardsPartitioner(2))
        managers = [rx.CheckpointManager(url, {"w": w}, max_to_keep=1) for url in URLS]
        for step in (1, 2):
            w.assign(np.arange(5) * step)
            for manager in managers:
                manager.save(step)
                manager.wait()
        for manager in managers:
            w.assign(np.zeros(5))
            assert manager.restore() == 2 and w.numpy()[4] == 8
        if jax.process_index() == 0:
            both = threading.Barrier(2, lambda: os.kill(os.getpid(), signal.SIGKILL))
            Draft.commit = lambda *_: both.wait()
        for manager in managers:
            manager.save(3)
        manager.wait()

    with pytest.raises(RuntimeError, match="SIGKILL"):
        rx.launch(job, workers=2)
    for url in URLS:
        w = rx.Variable(np.zeros(5, "f"))
        manager = rx.CheckpointManager(url, {"w": w}, max_to_keep=1)
        assert sorted(manager._folder.store.folders()) == ["2", "3"]
        assert (manager.restore(), w.numpy().tolist()) == (2, [0, 2, 4, 6, 8])
        manager.save(3)
        assert manager.restore() == 3 and len(manager._folder.store.folders()) == 1
