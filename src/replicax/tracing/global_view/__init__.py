"""`strategy.jit`: a step that sees whole arrays, as on one device, and that XLA partitions."""
