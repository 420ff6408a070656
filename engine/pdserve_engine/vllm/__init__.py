"""Everything that imports vLLM. Start at `launch.start`, which sets the environment before it does."""
