"""Parameter servers and the cluster coordinator. Only `engine` imports Dask."""
