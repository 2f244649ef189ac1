"""Importing this connects Keras to the strategies, or else arranges a warning that says why not."""

import functools
import os
from typing import Any

import keras

from replicax.core.context import current, warn


def _obstacle() -> str | None:
    """Connects Keras, or says what prevents that and how to mend it."""
    version = getattr(keras, "__version__", "of an unknown version")
    other_version = (
        f"replicax cannot drive Keras {version}. Install Keras 3.16: `pip install 'keras==3.16.*'`."
    )
    if not version.startswith("3."):
        return other_version
    if (backend := keras.backend.backend()) != "jax":
        return (
            f"Keras uses its {backend!r} back end, and replicax runs on JAX. Set the environment "
            "variable KERAS_BACKEND=jax before importing Keras."
        )
    try:
        from replicax.integrations.keras import hooks
    except (ImportError, AttributeError) as error:  # `keras_compat` misses a private name.
        return f"{other_version} ({error})"
    hooks.install()
    return None


def _warn_of_models_in_scopes(obstacle: str) -> None:
    original = keras.Model.__init__

    @functools.wraps(original)
    def initialize(self: keras.Model, *args: Any, **kwargs: Any) -> None:
        if current.strategy is not None:
            warn(
                f"This Keras model ignores {current.strategy!r}: it will run on one device, and on "
                f"each host separately. {obstacle}",
                os.path.dirname(keras.__file__) + os.sep,
            )
        original(self, *args, **kwargs)

    keras.Model.__init__ = initialize


# A user's own module may be called `keras` too.
if hasattr(keras, "Model") and (_found := _obstacle()):
    _warn_of_models_in_scopes(_found)
