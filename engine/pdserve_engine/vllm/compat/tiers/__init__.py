"""KV in RAM and on disk: what we add to vLLM's offloading connector. Runs in the engine's processes."""
