"""Which workers a router can use. Workers are upgraded first, so a router needs no path for older ones."""

REVISION = 3
"""Raise it whenever routers begin to rely on something that earlier workers lack."""
