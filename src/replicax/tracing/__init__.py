"""From a Python step to one XLA program."""
