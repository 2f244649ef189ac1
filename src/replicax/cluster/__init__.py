"""Descriptions of clusters: `ClusterSpec`, addresses and resolvers."""
