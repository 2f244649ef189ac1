"""Who may connect. A Dask port runs any code that it is sent."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from distributed import Security

from replicax.cluster.address import Address
from replicax.parameter_server.roster import TaskRoster

_ROLES = ("scheduler", "worker", "client")

SecurityOptions = Security | Mapping[str, str | os.PathLike[str] | None] | None


class NetworkAccess(NamedTuple):
    """How one process reaches the others."""

    security: Security
    scheme: str

    def url(self, address: Address) -> str:
        return f"{self.scheme}://{address}"


def resolve_access(
    roster: TaskRoster, options: SecurityOptions, insecure: bool, role: str
) -> NetworkAccess:
    """Checks the certificate for the role that this process takes, or that none is needed."""
    security = _as_security(options)
    configs = map(security.get_tls_config_for_role, _ROLES)
    if security.require_encryption or any(c["ca_file"] or c["cert"] for c in configs):
        _check_certificate(security, role)
        return NetworkAccess(security, "tls")
    # A task on loopback runs whatever a distant scheduler sends it, so every address counts.
    for task, address in roster.addresses.items():
        if not address.is_loopback and not insecure:
            raise ValueError(
                f"The address of {task}, {address}, is not loopback, and its port would run any "
                "code that is sent to it. Turn on mutual TLS with `security={'ca_file': ..., "
                "'cert': ..., 'key': ...}` (--tls-ca-file, --tls-cert, --tls-key), or pass "
                "`insecure=True` (--insecure) on a network that only you can reach."
            )
    return NetworkAccess(security, "tcp")


def _as_security(security: SecurityOptions) -> Security:
    if security is None:
        return Security()  # Dask's own configuration.
    if isinstance(security, Security):
        return security
    if not isinstance(security, Mapping) or not set(security) <= {"ca_file", "cert", "key"}:
        given = list(security) if isinstance(security, Mapping) else type(security).__name__
        raise TypeError(
            "security must be a dict of the paths 'ca_file', 'cert' and 'key', or a "
            f"`distributed.Security`; got {given}."
        )
    paths = {name: str(path) for name, path in security.items() if path is not None}
    files = {f"tls_{role}_{n}": paths.get(n) for role in _ROLES for n in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=paths.get("ca_file"), **files)


def _check_certificate(security: Security, role: str) -> None:
    config = security.get_tls_config_for_role(role)
    if not config["ca_file"] or not config["cert"]:
        raise ValueError(
            f"Mutual TLS needs a certificate authority and a certificate for Dask's {role!r} "
            "role. Give all of 'ca_file', 'cert' and 'key'."
        )
    try:
        security.get_connection_args(role)
    except OSError as error:
        raise ValueError(
            f"The TLS files cannot be loaded: {error}. Check that 'ca_file', 'cert' and 'key' "
            "name PEM files, and that the key belongs to the certificate."
        ) from error
