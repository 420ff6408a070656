"""The tiers in CUDA's configuration: vLLM's real offloading scheduler and our disk tier, with no copies made."""

import json
import time
from pathlib import Path

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.outputs import KVConnectorOutput

from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.compat.core import guard
from tests.simulated.engine import Engine, resolve

PROMPT, WHOLE_CHUNKS = range(1000, 1900), 768
RAM = "--kv-offloading-size=0.05"
# As llm-d's guide for agents writes it.
PUBLISHED = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "connectors": [
            {
                "kv_connector": "OffloadingConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 25},
            },
            {"kv_connector": "NixlConnector", "kv_role": "kv_both"},
        ]
    },
}


class Tiered(Engine):
    """Each copy between the GPU and RAM ends within its step."""

    def __init__(self, *flags, layers=(), **options):
        super().__init__(resolve("prefill", "--num-gpu-blocks-override=140", *flags, **options), layers)
        self.nixl, self.offloading = self.scheduler.connector.sub_connectors
        self.stored_blocks = 0

    def _connector_output(self, metadata):
        time.sleep(0.001)  # The disk's threads get their turn.
        loads, stores = metadata.metadata[1].load_jobs, metadata.metadata[1].store_jobs
        self.stored_blocks += sum(len(job.src_spec.block_ids) for job in stores.values())
        done = OffloadingWorkerMetadata(dict.fromkeys([*loads, *stores], 1))
        return KVConnectorOutput(
            finished_recving={job.req_id for job in loads.values()},
            kv_connector_worker_meta=multi_connector.MultiKVConnectorWorkerMetadata((None, done)),
        )

    def hits(self, *prompts):
        for prompt in prompts:
            self.add(str(len(self.outputs)), prompt, 1, None)
            self.run()
            self.step(50)
        assert {seen.finish for seen in self.outputs.values()} == {"length"} and not self.usage
        return {tier.name: tier.hit_tokens for tier in self.offloading.tiers()}


@pytest.mark.parametrize("flag", [RAM, f"--kv-transfer-config={json.dumps(PUBLISHED)}"], ids=["flag", "published"])
def test_an_evicted_prompt_comes_from_ram_under_our_scheduler_and_behind_nixl(flag):
    engine = Tiered(flag, "--block-size=16")
    assert isinstance(engine.scheduler, guard.GuardedAsyncScheduler) and type(engine.nixl).__name__ == "NixlConnector"
    others = [[number] * 900 for number in range(3)]
    assert engine.hits(PROMPT, *others, PROMPT) == {"ram": WHOLE_CHUNKS}


@pytest.mark.parametrize("model", ["Qwen3-VL-random", "gemma3"])
def test_another_engine_finds_a_prompt_on_disk_and_no_shared_memory_is_left(model, tmp_path):
    options = {"kv_cache_dir": str(tmp_path), "model": model}
    assert not any(Tiered(RAM, **options).hits(PROMPT).values())
    assert Tiered(RAM, **options).hits(PROMPT)["disk"] >= WHOLE_CHUNKS
    assert not Tiered(RAM, "--kv-cache-dtype=fp8", **options).hits(PROMPT)["disk"]
    assert not list(
        Path("/dev/shm").glob(f"vllm_offload_{Tiered(RAM, **options).config.kv_transfer_config.engine_id}*")
    )


def test_a_hybrid_gets_its_tiers():
    engine = Tiered(RAM, model="qwen3_5", layers=["full", "state"])
    assert engine.hits(PROMPT).keys() == {"ram"} and engine.stored_blocks


def test_a_request_that_fails_between_two_chunks_stores_only_what_was_computed():
    engine = Tiered(RAM, "--max-num-batched-tokens=256", "--max-num-seqs=4")
    fields = {"modality": "image", "identifier": "gone", "mm_position": PlaceholderRange(300, 64)}
    media = [MultiModalFeatureSpec(data=MultiModalKwargsItem({}), **fields)]
    engine.add("bare", PROMPT, 1, None, media, **{guard.BARE: [300]})
    engine.run()
    assert (
        engine.outputs["bare"].finish == "error" and engine.stored_blocks * engine.config.cache_config.block_size <= 256
    )


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--no-enable-prefix-caching", "prefix cache"),
        ("--prefix-caching-hash-algo=xxhash", "after a restart"),
        ("--load-format=dummy", "weights"),
    ],
)
def test_what_a_folder_cannot_serve_is_refused_by_name(flag, cause, tmp_path):
    with pytest.raises(SetupError, match=f"--kv-cache-dir.*{cause}"):
        resolve("prefill", flag, kv_cache_dir=str(tmp_path))


def test_an_encoder_has_no_kv_connector_and_prefill_takes_its_embeddings():
    encoder, prefill = (resolve(role).resolved for role in ("encode", "prefill"))
    assert encoder.kv_transfer_config is None and encoder.model_config.multimodal_config.mm_encoder_only
    assert (encoder.ec_transfer_config.ec_role, prefill.ec_transfer_config.ec_role) == ("ec_producer", "ec_consumer")
