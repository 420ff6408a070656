"""The requests that the load generator sends: made up, read from a file, or replayed from a trace."""
