"""One request's way through the workers, and all that it owns meanwhile. Start at `flow.py`."""
