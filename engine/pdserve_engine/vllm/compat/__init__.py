"""All that depends on a vLLM release, and every reach into the private parts of vLLM and NIXL.

`releases` says how the releases differ, and `hooks` lists and checks the private parts. `front` uses them in the
worker's own process, and `guard`, `connector`, `continuing` and `clocks` in the engine's.
"""
