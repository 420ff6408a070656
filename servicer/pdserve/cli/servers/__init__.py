"""The commands that run one server: `router`, `prefill`, `decode` and `encode`."""
