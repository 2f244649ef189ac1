"""Reads the variables that launchers set."""

import os

from replicax.cluster.address import MAX_PORT

# Above the ports that Linux gives to outgoing connections, where JAX puts its own, and with
# room after the last for the other tasks of a node.
_FIRST_PORT, _PORTS = 61440, 3584


def is_set(name: str) -> bool:
    """False for an empty variable too, which is what a template leaves of an unset one."""
    return bool(os.environ.get(name, "").strip())


def first_set(*names: str) -> str | None:
    """The first of these variables that is set."""
    return next(filter(is_set, names), None)


def number(name: str) -> int:
    """The value of a variable that is set."""
    text = os.environ[name]
    if not text.strip().isdecimal():
        raise ValueError(f"{name} must be a whole number from 0 up, but is {text!r}.")
    return int(text)


def chosen_port(variable: str = "JAX_COORDINATOR_PORT") -> int | None:
    """The chief's port, if the user has chosen one."""
    if not is_set(variable):
        return None
    if not 0 < (port := number(variable)) <= MAX_PORT:
        raise ValueError(f"{variable} is {port}. Use a port from 1024 to {MAX_PORT}.")
    return port


def port_of_job(job_number: int) -> int:
    """The chief's port. It follows the job's number, so that jobs on one node do not meet."""
    return chosen_port() or _FIRST_PORT + job_number % _PORTS
