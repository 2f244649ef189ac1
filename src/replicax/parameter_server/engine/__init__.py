"""The Dask side of a cluster. It is imported on first use, because Dask is an extra."""

import logging

try:
    import dask
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError(
        "Parameter servers run on Dask Distributed, which is not installed. Install it with "
        "`pip install 'replicax[ps]'`."
    ) from error

# Dask logs tracebacks for the lost workers and connections that are routine here.
if not dask.config.get("logging", None) and not dask.config.get("distributed.logging", None):
    for _name in ("distributed", "distributed.client", "distributed.worker", "distributed.core"):
        logging.getLogger(_name).setLevel(logging.CRITICAL + 1)
