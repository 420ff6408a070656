"""vLLM's NIXL connector with the CPU fixes that a pdserve worker has, and nothing else of ours."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import nixl

from pdserve_engine.vllm.compat.core.connector import sparing_cores


class NixlConnector(nixl.NixlConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        with sparing_cores(vllm_config):
            super().__init__(vllm_config, role, kv_cache_config)
