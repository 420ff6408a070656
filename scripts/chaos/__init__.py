"""`make chaos`: mixed requests against real engines under random faults, each checked against a single engine."""
