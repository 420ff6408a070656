"""The flags of `vllm serve` that a worker refuses, each with what to do instead. docs/from-vllm.md lists them."""

_ROUTERS = "give it, written in full, to `pdserve router` or `pdserve up`"
_PROXY = "put a proxy in front of the router"
_NO_CONTENT = "answers are never logged; requests are, with --enable-log-requests"
_OUTSIDE_BALANCER = "start a worker for each rank, with --data-parallel-rank"

# These ask for what is so in any case.
ALWAYS_SO = (
    "disable_access_log_for_endpoints",
    "disable_fastapi_docs",
    "disable_uvicorn_access_log",
    "enable_request_id_headers",
    "enable_ssl_refresh",
)

# The commands take these for themselves. One gets as far as the engine if it is cut short or given to the wrong one.
TAKEN_EARLIER = {
    **dict.fromkeys(("api_key", "grpc_port", "sse_keep_alive_interval"), _ROUTERS),
    **dict.fromkeys(("allow_credentials", "allowed_headers", "allowed_methods", "allowed_origins"), _ROUTERS),
    **dict.fromkeys(
        ("ssl_ca_certs", "ssl_cert_reqs", "ssl_certfile", "ssl_keyfile"),
        f"{_ROUTERS}; a worker's own are --tls-cert, --tls-key and --tls-client-ca",
    ),
    **dict.fromkeys(
        ("allowed_media_domains", "config", "host", "port", "shutdown_timeout", "uvicorn_log_level"),
        "write its name in full",
    ),
}

REASONS = {
    "allowed_local_media_path": "workers read no local files; send the media inline, or see --allow-media-host",
    "api_server_count": "run more routers",
    "cohere_is_reasoning_model": "there are no Cohere routes; use /v1/chat/completions",
    "data_parallel_multi_port_external_lb": _OUTSIDE_BALANCER,
    "data_parallel_supervisor_port": _OUTSIDE_BALANCER,
    "default_mm_loras": "an adapter is chosen by the request's `model`; list it in --lora-modules",
    "dp_supervisor_probe_failure_threshold": "the router watches each worker; see its --worker-timeout",
    "dp_supervisor_probe_interval_s": "the router watches each worker; see its --worker-timeout",
    "dp_supervisor_probe_timeout_s": "the router watches each worker; see its --worker-timeout",
    "ec_transfer_config": "prefill runs the encoder itself; leave it out",
    "enable_flash_late_interaction": "pooling models are not served; leave it out",
    "enable_log_deltas": _NO_CONTENT,
    "enable_log_outputs": _NO_CONTENT,
    "enable_mm_embeds": "requests cannot carry embeddings; send the media itself",
    "enable_offline_docs": "the router serves no documentation; leave it out",
    "enable_per_request_metrics": "each request's times are in its trace; set OTEL_EXPORTER_OTLP_ENDPOINT",
    "enable_prompt_embeds": "requests cannot carry embeddings; send text or token ids",
    "enable_scale_out": "/v1/chat/completions/render needs no flag; for the rest, use the workers' gRPC services",
    "enable_server_load_tracking": "read the router's /metrics, or run `pdserve status`",
    "enable_tokenizer_info_endpoint": "read the model's tokenizer_config.json",
    "grpc": "the router always serves gRPC, on its --grpc-port",
    "h11_max_header_count": _PROXY,
    "h11_max_incomplete_event_size": _PROXY,
    "headless_client_handshake_address": _OUTSIDE_BALANCER,
    "kv_offloading_size": "it replaces the NIXL connector; leave it out",
    "log_error_stack": "an internal error is always logged with its traceback; leave it out",
    "max_log_len": "prompts are not logged by the router; leave it out",
    "max_tokenize_tokens": "the limit on a body's size applies; leave it out",
    "middleware": _PROXY,
    "mm_processor_cache_type": "the worker has its own memory of media, which --mm-processor-cache-gb sizes",
    "mm_shm_cache_max_object_size_mb": "the worker has its own memory of media, which --mm-processor-cache-gb sizes",
    "mm_tensor_refs_config": "there is no /inference/v1/generate; send the media itself",
    "otlp_traces_endpoint": "set OTEL_EXPORTER_OTLP_ENDPOINT",
    "root_path": "have your proxy take the prefix off",
    "scheduler_cls": "the worker needs its own scheduler; leave it out",
    "skip_tokenizer_init": "workers need the tokenizer; a prompt may still be token ids",
    "ssl_ciphers": _PROXY,
    "tokens_only": "workers need the tokenizer; send token ids, with return_token_ids",
    "tool_server": "the caller runs the tools; declare them as functions",
    "uds": "the router listens on --host and --port",
    "video_pruning_rate": "its positions come from embeddings that decode never has; sample fewer frames instead",
}
OTHERWISE = "it configures vLLM's own HTTP server, and the router has nothing like it"
