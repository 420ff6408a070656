"""The prefill and decode servicers, over any engine."""
