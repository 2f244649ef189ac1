"""Collectives as programs of their own, which all hosts call together outside any step."""
