"""Our changes to vLLM's scheduler and connector, which run in the engine's own processes."""
