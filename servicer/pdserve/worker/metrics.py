"""A worker's own metrics. vLLM adds its own to the default registry."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from pdserve.telemetry.probes import SECONDS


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
