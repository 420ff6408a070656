"""All that depends on a vLLM release, and every reach into the private parts of vLLM and NIXL."""
