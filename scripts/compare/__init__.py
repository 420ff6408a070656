"""`make bench`: pdserve beside `vllm serve`, SMG, vllm-router and Dynamo. Start at `run.py`."""
