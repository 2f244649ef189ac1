"""Contexts, values, devices and the few facts about JAX that the rest builds on."""
