"""`replicax server`: the worker or ps task that `TF_CONFIG` names."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import threading

import jax

from replicax.cluster.tf_config import TFConfigClusterResolver
from replicax.core.cpu_tuning import keep_freed_memory
from replicax.parameter_server.server import Server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tls-ca-file", help="the cluster's certificate authority, as PEM")
    parser.add_argument("--tls-cert", help="this task's certificate, signed by that authority")
    parser.add_argument("--tls-key", help="the certificate's private key")
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="allow addresses other than loopback without TLS: anyone who reaches them runs code",
    )
    parser.add_argument("--verbose", action="store_true", help="report joining and leaving")


def run(args: argparse.Namespace) -> int:
    resolver = TFConfigClusterResolver()
    if not resolver.cluster_spec() or resolver.task_type is None:
        raise ValueError(
            "TF_CONFIG must name the cluster and this task, as in "
            """'{"cluster": {"worker": ["127.0.0.1:2222"], "ps": ["127.0.0.1:2223"]}, """
            """"task": {"type": "ps", "index": 0}}'."""
        )
    if resolver.task_type != "worker":
        jax.config.update("jax_platforms", "cpu")  # The accelerators are for the workers.
    keep_freed_memory(spare_megabytes=64)  # Each pull and push needs a new buffer.
    if args.verbose:
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("replicax").setLevel(logging.INFO)
    files = {"ca_file": args.tls_ca_file, "cert": args.tls_cert, "key": args.tls_key}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        server = Server(
            resolver.cluster_spec(),
            resolver.task_type,
            resolver.task_id,
            security=files if any(files.values()) else None,
            insecure=args.insecure,
        )
    except ImportError as error:
        raise RuntimeError(str(error)) from None
    with contextlib.suppress(SystemExit), server:
        server.join()
    if threading.active_count() > 1:
        # A call is still running. If it left XLA while Python shuts down, the process would abort.
        sys.stdout.flush()
        os._exit(0)
    return 0
