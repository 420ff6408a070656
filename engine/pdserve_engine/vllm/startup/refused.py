"""The flags of `vllm serve` that a worker refuses or has replaced, and why. docs/from-vllm.md lists them."""

_ROUTERS = "give it, written in full, to `pdserve router` or `pdserve up`"
_IN_FULL = "write its name in full"
_PROXY = "put a proxy in front of the router"
_NOT_RETURNED = "answers do not carry what it collects; leave it out"
_NO_SCALING = "there is no route that would scale the engine; start or stop workers"
_NO_RECOVERY = "a worker whose engine fails exits, and its requests resume elsewhere; leave it out"
_NO_SLEEP = "there is no route that would put a worker to sleep"
_ONLY_TEXT = "only decoder-only models that generate text are served; leave it out"
_NO_PRUNING = "pruned positions come from embeddings that decode never has; sample fewer frames instead"

# These flags ask for what pdserve does in any case, so they are accepted in silence.
ALWAYS_SO = (
    "disable_access_log_for_endpoints",
    "disable_fastapi_docs",
    "disable_uvicorn_access_log",
    "enable_request_id_headers",
    "enable_ssl_refresh",
)

# pdserve's commands read these flags themselves. One reaches the engine only if abbreviated or on the wrong command.
TAKEN_EARLIER = {
    **dict.fromkeys(("api_key", "grpc_port", "sse_keep_alive_interval"), _ROUTERS),
    **dict.fromkeys(("allow_credentials", "allowed_headers", "allowed_methods", "allowed_origins"), _ROUTERS),
    **dict.fromkeys(
        ("ssl_ca_certs", "ssl_cert_reqs", "ssl_certfile", "ssl_keyfile"),
        f"{_ROUTERS}; a worker's own are --tls-cert, --tls-key and --tls-client-ca",
    ),
    **dict.fromkeys(("allowed_media_domains", "config", "host", "port"), _IN_FULL),
    **dict.fromkeys(("data_parallel_supervisor_port", "shutdown_timeout", "uvicorn_log_level"), _IN_FULL),
}

# These flags tune a part of `vllm serve` that a worker does not run. Each is accepted, with a line that says so.
REPLACED = {
    "allowed_local_media_path": "workers read no local files, so a file: URL gets a 400; send the media inline",
    "api_server_count": "routers take the place of API servers; run more of them",
    "cohere_is_reasoning_model": "there are no Cohere routes",
    "enable_flash_late_interaction": "pooling models are not served",
    "enable_log_deltas": "answers are never logged",
    "enable_offline_docs": "the router serves no documentation",
    "endpoint_plugin_stop_timeout": "the router loads no endpoint plugins",
    "log_error_stack": "an internal error is always logged with its traceback",
    "max_log_len": "prompts are never logged",
    "sleep_preserve_parameter_names": _NO_SLEEP,
    **dict.fromkeys(
        ("dp_supervisor_probe_failure_threshold", "dp_supervisor_probe_interval_s", "dp_supervisor_probe_timeout_s"),
        "a worker watches its own ranks; see --engine-timeout",
    ),
    **dict.fromkeys(
        ("h11_max_header_count", "h11_max_incomplete_event_size"), "the router has its own limits on headers"
    ),
    **dict.fromkeys(
        ("mm_processor_cache_type", "mm_shm_cache_buffer_name", "mm_shm_cache_max_object_size_mb"),
        "a worker has its own memory of media, which --mm-processor-cache-gb sizes",
    ),
    **dict.fromkeys(("enable_nccl_comm_suspend", "sleep_mode_backend", "sleep_mode_offload_cudagraph"), _NO_SLEEP),
}
REPLACED_ON_DECODE = dict.fromkeys(
    ("cache_aware_admission_threshold", "cache_aware_admission_window"),
    "decode takes the oldest request first, so that resumed requests advance; only prefill applies it",
)
REPLACED_ON_ENCODE = {
    **dict.fromkeys(
        (
            *("cache_aware_admission_threshold", "cache_aware_admission_window", "kv_events_config"),
            *("kv_offloading_backend", "kv_offloading_size", "kv_transfer_config", "num_gpu_blocks_override"),
        ),
        "an encoder holds no KV",
    ),
    **dict.fromkeys(("enable_lora", "lora_modules", "speculative_config"), "an encoder runs no language model"),
}
# These flags have only a part of their effect, and one line says which part.
PARTLY = {
    "data_parallel_multi_port_external_lb": "one worker serves this host's ranks on --port, and picks among them",
    "enable_sleep_mode": f"it picks the memory allocator, but {_NO_SLEEP}",
}

REASONS = {
    "aux_output_config": _NOT_RETURNED,
    "checkpoint_prepare_on_startup": "there is no route that would restore the engine; leave it out",
    "default_mm_loras": "an adapter is chosen by the request's `model`; list it in --lora-modules",
    "diffusion_config": _ONLY_TEXT,
    "ec_transfer_config": "workers have a connector of their own; run `pdserve encode` for an encoder",
    "elastic_ep_max_dp_size": _NO_SCALING,
    "enable_elastic_ep": _NO_SCALING,
    "enable_fault_tolerance": _NO_RECOVERY,
    "enable_log_outputs": "answers are never logged; requests are, with --enable-log-requests",
    "enable_mm_embeds": "requests cannot carry embeddings; send the media itself",
    "enable_per_request_metrics": "each request's times are in its trace; set OTEL_EXPORTER_OTLP_ENDPOINT",
    "enable_prompt_embeds": "requests cannot carry embeddings; send text or token ids",
    "enable_prompt_token_ids": "requests cannot carry kv_transfer_params; send token ids to /v1/completions",
    "enable_return_routed_experts": _NOT_RETURNED,
    "enable_scale_out": "/v1/chat/completions/render needs no flag; for the rest, use the workers' gRPC services",
    "enable_server_load_tracking": "read the router's /metrics, or run `pdserve status`",
    "enable_tokenizer_info_endpoint": "read the model's tokenizer_config.json",
    "enable_trace_replay": "a trace cannot be handed from prefill to decode; leave it out",
    "fault_tolerance_config": _NO_RECOVERY,
    "grpc": "the router always serves gRPC, on its --grpc-port",
    "headless_client_handshake_address": "it belongs to vLLM's Rust front end; leave it out",
    "io_processor_plugin": _ONLY_TEXT,
    "max_tokenize_tokens": "the limit on a body's size applies; leave it out",
    "middleware": _PROXY,
    "mm_encoder_only": "the role decides that; run `pdserve encode` for an encoder",
    "mm_tensor_refs_config": "there is no /inference/v1/generate; send the media itself",
    "otlp_traces_endpoint": "set OTEL_EXPORTER_OTLP_ENDPOINT",
    "per_request_spec_decode_metrics": "read vLLM's metrics of speculation on the worker's /metrics",
    "pooler_config": _ONLY_TEXT,
    "profiler_config": "there is no route that would start the profiler; profile plain `vllm serve`",
    "return_sampling_mask": _NOT_RETURNED,
    "root_path": "have your proxy take the prefix off",
    "scheduler_cls": "the worker needs its own scheduler; leave it out",
    "skip_tokenizer_init": "workers need the tokenizer; a prompt may still be token ids",
    "ssl_ciphers": _PROXY,
    "tokens_only": "workers need the tokenizer; send token ids, with return_token_ids",
    "tool_server": "the caller runs the tools; declare them as functions",
    "uds": "the router listens on --host and --port",
    "video_pruning_method": _NO_PRUNING,
    "video_pruning_rate": _NO_PRUNING,
    "weight_transfer_config": "there is no route that would send weights; restart the workers with the new ones",
}
OTHERWISE = "it configures vLLM's own HTTP server, and the router has nothing like it"
