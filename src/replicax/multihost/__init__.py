"""Runs one job on several hosts: start-up, the side channel, consistency checks, the watchdog."""
