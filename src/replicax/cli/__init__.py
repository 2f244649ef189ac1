"""The `replicax` command: one module for each subcommand."""
