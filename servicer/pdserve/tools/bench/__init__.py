"""The load generator behind `pdserve bench`. Start at `run.py`."""
