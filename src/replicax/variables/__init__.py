"""Variables: their placement on devices, and reading and writing them in and out of steps."""
