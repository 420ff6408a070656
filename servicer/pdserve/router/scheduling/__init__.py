"""The queue, and the choice of workers for each request: filter, score, place, reserve."""
