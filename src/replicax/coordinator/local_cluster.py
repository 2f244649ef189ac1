"""A released path. The class is also `rx.LocalCluster`."""

from replicax.parameter_server.local_cluster import LocalCluster as LocalCluster
