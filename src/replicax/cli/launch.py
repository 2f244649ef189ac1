"""`replicax launch`: a script as several processes on this machine."""

import argparse
import os
import pathlib
import sys
import tempfile

from replicax.core.counts import require_count
from replicax.launcher.local_job import local_tasks
from replicax.launcher.supervisor import Supervisor, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --workers N [options] script.py [args ...]"
    add = parser.add_argument
    add("--workers", type=int, required=True, metavar="N", help="the number of worker processes")
    add(
        "--devices-per-worker",
        type=int,
        metavar="D",
        help="GPUs for each worker (default: an equal share), or CPU devices where there is no GPU",
    )
    add(
        "--max-restarts",
        type=int,
        default=0,
        metavar="K",
        help="start again after a failure or a preemption, at most K times (default: 0)",
    )
    add(
        "--ps",
        type=int,
        default=0,
        metavar="M",
        help="start M parameter servers and N serving workers, and run the script once as chief",
    )
    add(
        "--grace-period",
        type=int,
        default=30,
        metavar="SECONDS",
        help="how long tasks may take to save and end after SIGTERM or Ctrl-C (default: 30)",
    )
    add("-m", "--module", action="store_true", help="the script is a module, as in `python -m`")
    add("script", nargs=argparse.REMAINDER, help="the script, then its arguments, passed as typed")


def run(args: argparse.Namespace) -> int:
    require_count("--workers", args.workers)
    require_count("--max-restarts", args.max_restarts, least=0)
    require_count("--ps", args.ps, least=0)
    require_count("--grace-period", args.grace_period, least=0)
    if args.devices_per_worker is not None:
        require_count("--devices-per-worker", args.devices_per_worker)
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise ValueError("Name the script to run: `replicax launch --workers 2 train.py`.")
    if not args.module and not os.path.exists(script[0]):
        raise ValueError(
            f"The script {script[0]!r} does not exist. Give the path of a Python file, without "
            "`python` before it, or a module after -m."
        )
    command = [sys.executable, "-m" if args.module else "--", *script]
    with tempfile.TemporaryDirectory(prefix="replicax-launch-") as notices:
        supervisor = Supervisor(
            lambda: local_tasks(command, args.workers, args.devices_per_worker, args.ps),
            args.max_restarts,
            args.grace_period,
            pathlib.Path(notices),
        )
        with supervisor.forwarding_signals():
            failure = supervisor.run()
    if failure is None:
        return 0
    report(f"the job {'is unfinished' if failure.was_preempted else 'failed'}: {failure}.")
    return failure.shell_status
