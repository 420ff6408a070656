"""`make bench`: pdserve beside one `vllm serve`, SMG and vllm-router. Start at `run.py`."""
