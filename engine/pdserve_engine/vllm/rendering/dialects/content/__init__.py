"""Rewrites the parts, items and tools that vLLM would drop or not know, or refuses them by name."""
