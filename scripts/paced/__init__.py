"""Real vLLM on a CPU, waiting as long as a GPU would instead of computing. Its times are emulated.

The API server, the media processor, the scheduler, the prefix cache and NIXL all run as they are, so a server's own
costs show beside a GPU's. `pace.py` has the times, and `launch.py` puts the worker under a server.
"""
