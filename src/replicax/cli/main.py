"""Finds the subcommand's module, which has `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from replicax import __version__

COMMANDS = {
    "demo": "train a small model under any strategy",
    "doctor": "show the devices and the cluster that were detected, and test them",
    "launch": "run a script as several processes on this machine",
    "server": "serve as the worker or ps task that TF_CONFIG names",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `replicax ARGV...` and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="replicax", description="The tf.distribute programming model on JAX."
    )
    parser.add_argument("--version", action="version", version=f"replicax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command

    # Only the chosen module is imported, so one subcommand's extras never hold up another.
    module = importlib.import_module(f".{name}", __package__)
    parser = argparse.ArgumentParser(
        prog=f"replicax {name}", description=COMMANDS[name], allow_abbrev=False
    )
    module.add_arguments(parser)
    args = parser.parse_args(argv[1:])
    try:
        return module.run(args)
    except (ValueError, RuntimeError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
