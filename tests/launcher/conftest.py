from host_jobs import no_cluster_in_the_environment  # noqa: F401
