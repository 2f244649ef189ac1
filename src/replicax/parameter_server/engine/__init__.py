"""The Dask side of a cluster. It is imported on first use, because Dask is an extra."""

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError(
        "Parameter servers run on Dask Distributed, which is not installed. Install it with "
        "`pip install 'replicax[ps]'`."
    ) from error
