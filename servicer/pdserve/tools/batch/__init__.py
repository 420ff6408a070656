"""`pdserve batch`: answers a file in OpenAI's batch format through a router, and goes on after an interruption."""
