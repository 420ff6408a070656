"""Turns flags and the environment into settings for vLLM, before any weights are loaded."""
