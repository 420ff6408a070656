"""The commands that call a running router or plan a fleet: `chat`, `batch`, `status`, `check`, `bench` and `plan`."""
