"""The tf.distribute programming model on JAX."""

__version__ = "0.1.0"
