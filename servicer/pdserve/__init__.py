"""Disaggregated prefill/decode serving on vLLM. The Python client is `pdserve.client`."""
