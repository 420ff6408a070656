"""How a worker gets from a request or a continuation to a prompt that is ready to run."""
