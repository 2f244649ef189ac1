"""Collectives as pure functions of a value and a group of replicas."""
