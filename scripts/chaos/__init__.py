"""`make chaos`: mixed requests and bursts under overlapping faults, each checked against a single engine."""
