"""Every private part of vLLM that we use, and why. A worker checks for them before it starts."""

import inspect
import pkgutil

from pdserve_engine.errors import SetupError

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_NIXL_SCHEDULER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler:NixlBaseConnectorScheduler"

# The class, a name in its source, and what we need it for.
PRIVATE_PARTS = (
    (_SCHEDULER, "_try_schedule_encoder_inputs", "to stop an encoder run that would kill the engine"),
    (_SCHEDULER, "encoder_cache_mismatch_reqs", "to fail one request from inside a step"),
    (_SCHEDULER, "finished_recving_kv_req_ids", "to tell which KV loads are done"),
    (_SCHEDULER, "grammar_compile_error_reqs", "to report a bad grammar as the caller's mistake"),
    (_NIXL_SCHEDULER, "_reqs_need_send", "to end a lease early"),
    ("vllm.v1.engine.core_client:AsyncMPClient", "_send_input", "to abort a finished request on every rank"),
    ("vllm.v1.engine.output_processor:OutputProcessor", "queue.put(", "to take tokens as they are produced"),
    ("vllm.v1.engine.core:EngineCore", "get_kv_cache_group_metadata", "to count the KV cache groups"),
    ("vllm.v1.engine.logprobs:LogprobsProcessor", "_verify_tokens", "to spell tokens as vLLM does"),
    (
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
        "_grammar_from_parser",
        "to rebuild a parser's request",
    ),
)


def check() -> None:
    for owner, name, purpose in PRIVATE_PARTS:
        if name not in inspect.getsource(pkgutil.resolve_name(owner)):
            raise SetupError(f"this vLLM has no {owner}.{name}, which is needed {purpose}: install vLLM 0.32")
