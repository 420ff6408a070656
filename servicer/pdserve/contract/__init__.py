"""What routers and workers have to understand in the same way."""
