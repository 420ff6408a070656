"""A worker's own metrics. vLLM adds its own to the default registry."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from pdserve.telemetry.probes import SECONDS
from pdserve_engine.types import EngineLoad


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Gauge("pdserve_worker_requests", "Choices taken and not finished.", registry=registry)
        self.reserved = Gauge(
            "pdserve_worker_reserved", "Choices that decode keeps room for, and has not started.", registry=registry
        )
        self.kv_blocks_used = Gauge(
            "pdserve_worker_kv_blocks_used", "KV blocks held by requests and hand-offs.", registry=registry
        )
        self.kv_usage = Gauge("pdserve_worker_kv_usage_ratio", "The share of KV blocks held.", registry=registry)
        self.media = Counter(
            "pdserve_media_processed_total", "Pictures, videos and recordings processed.", registry=registry
        )
        self.memory_bytes = Gauge(
            "pdserve_media_memory_bytes",
            "What the media memory holds: tensors, files, identities or names.",
            ["kind"],
            registry=registry,
        )
        self.pixels = Gauge(
            "pdserve_media_pixels",
            "Pixels that open requests hold or wait for, decoded or processed.",
            ["stage", "state"],
            registry=registry,
        )
        self.videos = Counter(
            "pdserve_videos_decoded_total",
            "Videos decoded: sparse, from only what their sampled frames need, or whole.",
            ["way"],
            registry=registry,
        )
        self.media_items = Counter(
            "pdserve_media_items_total",
            "Pictures, videos and recordings rendered, remembered or not.",
            registry=registry,
        )
        self.tokenized = Counter(
            "pdserve_token_memory_tokens_total",
            "Prompt tokens that were a hit in the token memory, or a miss.",
            ["outcome"],
            registry=registry,
        )
        self.token_memory_bytes = Gauge("pdserve_token_memory_bytes", "What the token memory holds.", registry=registry)
        self.block_hashes = Counter(
            "pdserve_block_hashes_total",
            "Hashes of long prompts' KV blocks that were a hit in the engine's memory of them, or a miss.",
            ["outcome"],
            registry=registry,
        )
        self.tier_bytes = Gauge(
            "pdserve_kv_tier_bytes", "The size of each KV tier, and what is used.", ["tier", "state"], registry=registry
        )
        self.tier_hits = Counter(
            "pdserve_kv_tier_hit_tokens_total", "Prompt tokens loaded from each KV tier.", ["tier"], registry=registry
        )
        self.stored = Counter(
            "pdserve_stored_media_total",
            "Reads of an item's identity or embeddings from --kv-cache-dir: a hit or a miss.",
            ["kind", "outcome"],
            registry=registry,
        )
        self.encoded = Counter(
            "pdserve_encoded_media_total",
            "New items that prefill had encoders for: encoded, or kept because small, busy, refused or failed.",
            ["outcome"],
            registry=registry,
        )
        self.early = Counter(
            "pdserve_early_tokens_total",
            "Prompt tokens computed while the rest of their media was being fetched or processed.",
            registry=registry,
        )
        self.precomputed = Counter(
            "pdserve_precomputed_tokens_total",
            "Tokens of answers that idle prefill has cached for the next turn.",
            registry=registry,
        )
        self.identities = Counter(
            "pdserve_identities_total", "Media identities: built, used or dropped.", ["outcome"], registry=registry
        )
        self.handoffs = Counter(
            "pdserve_handoffs_total",
            "Hand-offs: created or abandoned on prefill; consumed, released, refused or failed on decode.",
            ["outcome"],
            registry=registry,
        )
        self.taken_back = Counter(
            "pdserve_taken_back_total", "Answers that a lent prefill worker ended, to run prompts.", registry=registry
        )
        self.kv_wait = Histogram(
            "pdserve_kv_wait_seconds",
            "From submitting a hand-off to decode's first token.",
            buckets=SECONDS,
            registry=registry,
        )
        self.render = Histogram(
            "pdserve_render_seconds", "Fetching, processing and tokenizing.", buckets=SECONDS, registry=registry
        )
        self._followed: dict[Counter, int] = {}

    def follow(self, load: EngineLoad) -> None:
        """Takes over the engine's own counts."""
        counts = {self.block_hashes.labels(outcome): count for outcome, count in load.block_hashes.items()}
        for tier in load.tiers:
            counts[self.tier_hits.labels(tier.name)] = tier.hit_tokens
            self.tier_bytes.labels(tier.name, "size").set(tier.size_bytes)
            self.tier_bytes.labels(tier.name, "used").set(tier.used_bytes)
        for counter, count in counts.items():
            counter.inc(count - self._followed.get(counter, 0))
        self._followed |= counts
