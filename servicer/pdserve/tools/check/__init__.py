"""The checks behind `pdserve check`, that each pair of workers answers as decode does alone. Start at `run.py`."""
