"""The commands that call a running router or plan a fleet: `chat`, `status`, `check`, `bench` and `plan`."""
