"""How much work a worker has, how fast it does that work, and how much more it can take."""
