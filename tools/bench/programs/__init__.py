"""Whole programs that run with rlshm and with a peer. Each can be run by itself, with `python -m`."""
