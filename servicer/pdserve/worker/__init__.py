"""Prefill workers, decode workers and encoders, over any engine."""
