"""`Optimizer`: any Optax transformation, with one device's result however state is sharded."""
