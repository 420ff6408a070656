"""The commands that run one server: `router`, `prefill` and `decode`."""
