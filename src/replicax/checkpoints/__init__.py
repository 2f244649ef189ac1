"""Saves and restores training state. Only `folder` and `array_files` import Orbax."""
