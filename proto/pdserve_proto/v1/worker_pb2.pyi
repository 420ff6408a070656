from pdserve_proto.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_SERVING: _ClassVar[WorkerState]
    WORKER_STATE_DRAINING: _ClassVar[WorkerState]
    WORKER_STATE_STALLED: _ClassVar[WorkerState]
    WORKER_STATE_DEAD: _ClassVar[WorkerState]
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_SERVING: WorkerState
WORKER_STATE_DRAINING: WorkerState
WORKER_STATE_STALLED: WorkerState
WORKER_STATE_DEAD: WorkerState

class AdapterRecord(_message.Message):
    __slots__ = ("name", "weights", "path", "is_3d_lora_weight", "model", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    IS_3D_LORA_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    weights: str
    path: str
    is_3d_lora_weight: bool
    model: str
    version: int
    def __init__(self, name: _Optional[str] = ..., weights: _Optional[str] = ..., path: _Optional[str] = ..., is_3d_lora_weight: _Optional[bool] = ..., model: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class AdapterState(_message.Message):
    __slots__ = ("changes", "adapters", "held", "records")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    changes: int
    adapters: _containers.ScalarMap[str, str]
    held: _containers.RepeatedCompositeFieldContainer[AdapterRecord]
    records: _containers.RepeatedCompositeFieldContainer[AdapterRecord]
    def __init__(self, changes: _Optional[int] = ..., adapters: _Optional[_Mapping[str, str]] = ..., held: _Optional[_Iterable[_Union[AdapterRecord, _Mapping]]] = ..., records: _Optional[_Iterable[_Union[AdapterRecord, _Mapping]]] = ...) -> None: ...

class AdapterResponse(_message.Message):
    __slots__ = ("weights", "state")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    weights: str
    state: AdapterState
    def __init__(self, weights: _Optional[str] = ..., state: _Optional[_Union[AdapterState, _Mapping]] = ...) -> None: ...

class QuarantineRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class QuarantineResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResetCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResetCacheResponse(_message.Message):
    __slots__ = ("emptied",)
    EMPTIED_FIELD_NUMBER: _ClassVar[int]
    emptied: bool
    def __init__(self, emptied: _Optional[bool] = ...) -> None: ...

class Work(_message.Message):
    __slots__ = ("prompts", "tokens", "media")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    prompts: int
    tokens: int
    media: int
    def __init__(self, prompts: _Optional[int] = ..., tokens: _Optional[int] = ..., media: _Optional[int] = ...) -> None: ...

class Hint(_message.Message):
    __slots__ = ("router_id", "work", "marks", "token_gap_seconds", "most_tokens_ahead", "chunk_tokens", "weights", "tier")
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_GAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOST_TOKENS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    work: Work
    marks: _containers.RepeatedScalarFieldContainer[int]
    token_gap_seconds: float
    most_tokens_ahead: int
    chunk_tokens: int
    weights: str
    tier: str
    def __init__(self, router_id: _Optional[str] = ..., work: _Optional[_Union[Work, _Mapping]] = ..., marks: _Optional[_Iterable[int]] = ..., token_gap_seconds: _Optional[float] = ..., most_tokens_ahead: _Optional[int] = ..., chunk_tokens: _Optional[int] = ..., weights: _Optional[str] = ..., tier: _Optional[str] = ...) -> None: ...

class EncodeRequest(_message.Message):
    __slots__ = ("media", "options_json", "caller", "pairing", "request_id")
    class PairingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    media: NamedMedia
    options_json: bytes
    caller: str
    pairing: _containers.ScalarMap[str, str]
    request_id: str
    def __init__(self, media: _Optional[_Union[NamedMedia, _Mapping]] = ..., options_json: _Optional[bytes] = ..., caller: _Optional[str] = ..., pairing: _Optional[_Mapping[str, str]] = ..., request_id: _Optional[str] = ...) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("identity", "embeddings", "data")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    identity: bytes
    embeddings: _containers.RepeatedCompositeFieldContainer[Embeddings]
    data: bytes
    def __init__(self, identity: _Optional[bytes] = ..., embeddings: _Optional[_Iterable[_Union[Embeddings, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Embeddings(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class Encoder(_message.Message):
    __slots__ = ("address", "server_name", "requests")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVER_NAME_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    address: str
    server_name: str
    requests: int
    def __init__(self, address: _Optional[str] = ..., server_name: _Optional[str] = ..., requests: _Optional[int] = ...) -> None: ...

class Tier(_message.Message):
    __slots__ = ("name", "id", "size_bytes", "size_tokens", "used_bytes", "hit_tokens", "token_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    size_bytes: int
    size_tokens: int
    used_bytes: int
    hit_tokens: int
    token_seconds: float
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., size_bytes: _Optional[int] = ..., size_tokens: _Optional[int] = ..., used_bytes: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., token_seconds: _Optional[float] = ...) -> None: ...

class SeenPrompt(_message.Message):
    __slots__ = ("marks", "tokens")
    MARKS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    marks: _containers.RepeatedScalarFieldContainer[int]
    tokens: int
    def __init__(self, marks: _Optional[_Iterable[int]] = ..., tokens: _Optional[int] = ...) -> None: ...

class Speeds(_message.Message):
    __slots__ = ("prompt_seconds", "prompt_token_seconds", "media_seconds", "step_seconds", "step_sequence_seconds", "handoff_seconds", "render_seconds")
    PROMPT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_SEQUENCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RENDER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prompt_seconds: float
    prompt_token_seconds: float
    media_seconds: float
    step_seconds: float
    step_sequence_seconds: float
    handoff_seconds: float
    render_seconds: float
    def __init__(self, prompt_seconds: _Optional[float] = ..., prompt_token_seconds: _Optional[float] = ..., media_seconds: _Optional[float] = ..., step_seconds: _Optional[float] = ..., step_sequence_seconds: _Optional[float] = ..., handoff_seconds: _Optional[float] = ..., render_seconds: _Optional[float] = ...) -> None: ...

class FindMediaRequest(_message.Message):
    __slots__ = ("caller", "cache_salt", "media", "with_data")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    WITH_DATA_FIELD_NUMBER: _ClassVar[int]
    caller: str
    cache_salt: str
    media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    with_data: bool
    def __init__(self, caller: _Optional[str] = ..., cache_salt: _Optional[str] = ..., media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., with_data: _Optional[bool] = ...) -> None: ...

class FindMediaResponse(_message.Message):
    __slots__ = ("media", "told")
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    TOLD_FIELD_NUMBER: _ClassVar[int]
    media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    told: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    def __init__(self, media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., told: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ...) -> None: ...

class ForgetMediaRequest(_message.Message):
    __slots__ = ("caller", "cache_salt", "media", "unreached", "all_holders")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    UNREACHED_FIELD_NUMBER: _ClassVar[int]
    ALL_HOLDERS_FIELD_NUMBER: _ClassVar[int]
    caller: str
    cache_salt: str
    media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    unreached: Unreached
    all_holders: bool
    def __init__(self, caller: _Optional[str] = ..., cache_salt: _Optional[str] = ..., media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., unreached: _Optional[_Union[Unreached, _Mapping]] = ..., all_holders: _Optional[bool] = ...) -> None: ...

class Unreached(_message.Message):
    __slots__ = ("router_id", "workers")
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, router_id: _Optional[str] = ..., workers: _Optional[_Iterable[str]] = ...) -> None: ...

class ForgetMediaResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NamedMedia(_message.Message):
    __slots__ = ("uuid", "digest", "current", "size", "modality", "frame_list", "data", "holder", "told_number")
    UUID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    FRAME_LIST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    TOLD_NUMBER_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    digest: str
    current: bool
    size: int
    modality: str
    frame_list: bool
    data: bytes
    holder: str
    told_number: int
    def __init__(self, uuid: _Optional[str] = ..., digest: _Optional[str] = ..., current: _Optional[bool] = ..., size: _Optional[int] = ..., modality: _Optional[str] = ..., frame_list: _Optional[bool] = ..., data: _Optional[bytes] = ..., holder: _Optional[str] = ..., told_number: _Optional[int] = ...) -> None: ...

class RenderRequest(_message.Message):
    __slots__ = ("request", "caller", "named_media", "private_caches")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NAMED_MEDIA_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_CACHES_FIELD_NUMBER: _ClassVar[int]
    request: _inference_pb2.GenerateRequest
    caller: str
    named_media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    private_caches: bool
    def __init__(self, request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., caller: _Optional[str] = ..., named_media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., private_caches: _Optional[bool] = ...) -> None: ...

class RenderResponse(_message.Message):
    __slots__ = ("token_ids", "reply_json", "ignored_fields", "max_model_len", "media")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REPLY_JSON_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELDS_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    reply_json: bytes
    ignored_fields: _containers.RepeatedScalarFieldContainer[str]
    max_model_len: int
    media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., reply_json: _Optional[bytes] = ..., ignored_fields: _Optional[_Iterable[str]] = ..., max_model_len: _Optional[int] = ..., media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ...) -> None: ...

class Continuation(_message.Message):
    __slots__ = ("plan", "prompt_token_ids", "media_identity", "choices")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    plan: bytes
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    media_identity: bytes
    choices: _containers.RepeatedCompositeFieldContainer[OpenChoice]
    def __init__(self, plan: _Optional[bytes] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., media_identity: _Optional[bytes] = ..., choices: _Optional[_Iterable[_Union[OpenChoice, _Mapping]]] = ...) -> None: ...

class OpenChoice(_message.Message):
    __slots__ = ("index", "token_ids", "handoff")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    index: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    handoff: bytes
    def __init__(self, index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., handoff: _Optional[bytes] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("request", "decode_worker_id", "resume", "prefill_id", "arrival_micros", "caller", "named_media", "hint", "may_only_render", "private_caches", "trace_context", "prompt_ahead", "encoders", "encode_from_pixels")
    class TraceContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DECODE_WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ID_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_MICROS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NAMED_MEDIA_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    MAY_ONLY_RENDER_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_CACHES_FIELD_NUMBER: _ClassVar[int]
    TRACE_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_AHEAD_FIELD_NUMBER: _ClassVar[int]
    ENCODERS_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FROM_PIXELS_FIELD_NUMBER: _ClassVar[int]
    request: _inference_pb2.GenerateRequest
    decode_worker_id: str
    resume: Continuation
    prefill_id: str
    arrival_micros: int
    caller: str
    named_media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    hint: Hint
    may_only_render: bool
    private_caches: bool
    trace_context: _containers.ScalarMap[str, str]
    prompt_ahead: bool
    encoders: _containers.RepeatedCompositeFieldContainer[Encoder]
    encode_from_pixels: int
    def __init__(self, request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., decode_worker_id: _Optional[str] = ..., resume: _Optional[_Union[Continuation, _Mapping]] = ..., prefill_id: _Optional[str] = ..., arrival_micros: _Optional[int] = ..., caller: _Optional[str] = ..., named_media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., hint: _Optional[_Union[Hint, _Mapping]] = ..., may_only_render: _Optional[bool] = ..., private_caches: _Optional[bool] = ..., trace_context: _Optional[_Mapping[str, str]] = ..., prompt_ahead: _Optional[bool] = ..., encoders: _Optional[_Iterable[_Union[Encoder, _Mapping]]] = ..., encode_from_pixels: _Optional[int] = ...) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ("prompt", "deltas", "continuation", "media_needed", "media_processed", "kv_bytes", "only_rendered", "declined", "media", "ahead", "times", "media_encoded")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_FIELD_NUMBER: _ClassVar[int]
    MEDIA_NEEDED_FIELD_NUMBER: _ClassVar[int]
    MEDIA_PROCESSED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    ONLY_RENDERED_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    MEDIA_ENCODED_FIELD_NUMBER: _ClassVar[int]
    prompt: _inference_pb2.PromptInfo
    deltas: _containers.RepeatedCompositeFieldContainer[_inference_pb2.ChoiceDelta]
    continuation: Continuation
    media_needed: bool
    media_processed: int
    kv_bytes: int
    only_rendered: bool
    declined: Work
    media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    ahead: Continuation
    times: _inference_pb2.Times
    media_encoded: int
    def __init__(self, prompt: _Optional[_Union[_inference_pb2.PromptInfo, _Mapping]] = ..., deltas: _Optional[_Iterable[_Union[_inference_pb2.ChoiceDelta, _Mapping]]] = ..., continuation: _Optional[_Union[Continuation, _Mapping]] = ..., media_needed: _Optional[bool] = ..., media_processed: _Optional[int] = ..., kv_bytes: _Optional[int] = ..., only_rendered: _Optional[bool] = ..., declined: _Optional[_Union[Work, _Mapping]] = ..., media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., ahead: _Optional[_Union[Continuation, _Mapping]] = ..., times: _Optional[_Union[_inference_pb2.Times, _Mapping]] = ..., media_encoded: _Optional[int] = ...) -> None: ...

class AbandonRequest(_message.Message):
    __slots__ = ("prefill_id",)
    PREFILL_ID_FIELD_NUMBER: _ClassVar[int]
    prefill_id: str
    def __init__(self, prefill_id: _Optional[str] = ...) -> None: ...

class AbandonResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PrecomputeRequest(_message.Message):
    __slots__ = ("answered",)
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    answered: Continuation
    def __init__(self, answered: _Optional[_Union[Continuation, _Mapping]] = ...) -> None: ...

class PrecomputeResponse(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...

class ReserveRequest(_message.Message):
    __slots__ = ("reservation_id", "choices", "tokens", "priority", "resume", "local", "begun")
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    reservation_id: str
    choices: int
    tokens: int
    priority: int
    resume: bool
    local: bool
    begun: bool
    def __init__(self, reservation_id: _Optional[str] = ..., choices: _Optional[int] = ..., tokens: _Optional[int] = ..., priority: _Optional[int] = ..., resume: _Optional[bool] = ..., local: _Optional[bool] = ..., begun: _Optional[bool] = ...) -> None: ...

class ReserveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Amount(_message.Message):
    __slots__ = ("sequences", "blocks", "load_bytes", "pool_blocks")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    POOL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    blocks: int
    load_bytes: int
    pool_blocks: int
    def __init__(self, sequences: _Optional[int] = ..., blocks: _Optional[int] = ..., load_bytes: _Optional[int] = ..., pool_blocks: _Optional[int] = ...) -> None: ...

class Room(_message.Message):
    __slots__ = ("capacity", "free", "waiting", "watchers", "ranks")
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    WATCHERS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    capacity: Amount
    free: Amount
    waiting: int
    watchers: int
    ranks: _containers.RepeatedCompositeFieldContainer[Amount]
    def __init__(self, capacity: _Optional[_Union[Amount, _Mapping]] = ..., free: _Optional[_Union[Amount, _Mapping]] = ..., waiting: _Optional[int] = ..., watchers: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[Amount, _Mapping]]] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("request_id", "continuation", "request", "arrival_micros", "reservation_id", "caller", "named_media", "hint", "media_cached", "private_caches", "join_deltas")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_MICROS_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    NAMED_MEDIA_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_CACHED_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_CACHES_FIELD_NUMBER: _ClassVar[int]
    JOIN_DELTAS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    continuation: Continuation
    request: _inference_pb2.GenerateRequest
    arrival_micros: int
    reservation_id: str
    caller: str
    named_media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    hint: Hint
    media_cached: bool
    private_caches: bool
    join_deltas: bool
    def __init__(self, request_id: _Optional[str] = ..., continuation: _Optional[_Union[Continuation, _Mapping]] = ..., request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., arrival_micros: _Optional[int] = ..., reservation_id: _Optional[str] = ..., caller: _Optional[str] = ..., named_media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., hint: _Optional[_Union[Hint, _Mapping]] = ..., media_cached: _Optional[bool] = ..., private_caches: _Optional[bool] = ..., join_deltas: _Optional[bool] = ...) -> None: ...

class DecodeEvent(_message.Message):
    __slots__ = ("call_id", "accepted", "delta", "error")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    accepted: Accepted
    delta: _inference_pb2.ChoiceDelta
    error: _inference_pb2.Error
    def __init__(self, call_id: _Optional[int] = ..., accepted: _Optional[_Union[Accepted, _Mapping]] = ..., delta: _Optional[_Union[_inference_pb2.ChoiceDelta, _Mapping]] = ..., error: _Optional[_Union[_inference_pb2.Error, _Mapping]] = ...) -> None: ...

class Accepted(_message.Message):
    __slots__ = ("media_processed", "prompt", "plan", "media", "times")
    MEDIA_PROCESSED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    media_processed: int
    prompt: _inference_pb2.PromptInfo
    plan: bytes
    media: _containers.RepeatedCompositeFieldContainer[NamedMedia]
    times: _inference_pb2.Times
    def __init__(self, media_processed: _Optional[int] = ..., prompt: _Optional[_Union[_inference_pb2.PromptInfo, _Mapping]] = ..., plan: _Optional[bytes] = ..., media: _Optional[_Iterable[_Union[NamedMedia, _Mapping]]] = ..., times: _Optional[_Union[_inference_pb2.Times, _Mapping]] = ...) -> None: ...

class DecodeManyRequest(_message.Message):
    __slots__ = ("call_id", "start", "cancel", "reserve", "unreserve", "watch_room", "start_part", "receipt", "ahead", "trace_context", "more")
    class TraceContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    UNRESERVE_FIELD_NUMBER: _ClassVar[int]
    WATCH_ROOM_FIELD_NUMBER: _ClassVar[int]
    START_PART_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    TRACE_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    start: DecodeRequest
    cancel: bool
    reserve: ReserveRequest
    unreserve: str
    watch_room: bool
    start_part: bytes
    receipt: bool
    ahead: Continuation
    trace_context: _containers.ScalarMap[str, str]
    more: _containers.RepeatedCompositeFieldContainer[DecodeManyRequest]
    def __init__(self, call_id: _Optional[int] = ..., start: _Optional[_Union[DecodeRequest, _Mapping]] = ..., cancel: _Optional[bool] = ..., reserve: _Optional[_Union[ReserveRequest, _Mapping]] = ..., unreserve: _Optional[str] = ..., watch_room: _Optional[bool] = ..., start_part: _Optional[bytes] = ..., receipt: _Optional[bool] = ..., ahead: _Optional[_Union[Continuation, _Mapping]] = ..., trace_context: _Optional[_Mapping[str, str]] = ..., more: _Optional[_Iterable[_Union[DecodeManyRequest, _Mapping]]] = ...) -> None: ...

class DecodeManyResponse(_message.Message):
    __slots__ = ("events", "granted", "room", "columns", "wants_receipt")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    GRANTED_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[DecodeEvent]
    granted: _containers.RepeatedScalarFieldContainer[str]
    room: Room
    columns: DeltaColumns
    wants_receipt: bool
    def __init__(self, events: _Optional[_Iterable[_Union[DecodeEvent, _Mapping]]] = ..., granted: _Optional[_Iterable[str]] = ..., room: _Optional[_Union[Room, _Mapping]] = ..., columns: _Optional[_Union[DeltaColumns, _Mapping]] = ..., wants_receipt: _Optional[bool] = ...) -> None: ...

class DeltaColumns(_message.Message):
    __slots__ = ("call_ids", "indexes", "token_counts", "token_ids", "texts", "reasonings")
    CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    REASONINGS_FIELD_NUMBER: _ClassVar[int]
    call_ids: _containers.RepeatedScalarFieldContainer[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    token_counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    reasonings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, call_ids: _Optional[_Iterable[int]] = ..., indexes: _Optional[_Iterable[int]] = ..., token_counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ..., reasonings: _Optional[_Iterable[str]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("handoffs",)
    HANDOFFS_FIELD_NUMBER: _ClassVar[int]
    handoffs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, handoffs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ("ask_engine",)
    ASK_ENGINE_FIELD_NUMBER: _ClassVar[int]
    ask_engine: bool
    def __init__(self, ask_engine: _Optional[bool] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("worker_id", "role", "model_names", "max_model_len", "pairing", "max_requests", "kv_block_size", "kv_blocks", "version", "kv_shape", "attention_windows", "takes_pictures", "max_sequences", "kv_block_bytes", "kv_tokens", "dialects", "adapters", "ranks", "step_tokens", "lends", "prefills_in_turn", "kv_groups", "in_flight_tokens", "kv_path", "contract_revision", "takes_embeddings")
    class PairingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KV_SHAPE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_WINDOWS_FIELD_NUMBER: _ClassVar[int]
    TAKES_PICTURES_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DIALECTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LENDS_FIELD_NUMBER: _ClassVar[int]
    PREFILLS_IN_TURN_FIELD_NUMBER: _ClassVar[int]
    KV_GROUPS_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_PATH_FIELD_NUMBER: _ClassVar[int]
    CONTRACT_REVISION_FIELD_NUMBER: _ClassVar[int]
    TAKES_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    role: _inference_pb2.Role
    model_names: _containers.RepeatedScalarFieldContainer[str]
    max_model_len: int
    pairing: _containers.ScalarMap[str, str]
    max_requests: int
    kv_block_size: int
    kv_blocks: int
    version: str
    kv_shape: KvShape
    attention_windows: _containers.RepeatedScalarFieldContainer[int]
    takes_pictures: bool
    max_sequences: int
    kv_block_bytes: int
    kv_tokens: int
    dialects: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.ScalarMap[str, str]
    ranks: int
    step_tokens: int
    lends: bool
    prefills_in_turn: bool
    kv_groups: _containers.RepeatedCompositeFieldContainer[KvGroup]
    in_flight_tokens: int
    kv_path: KvPath
    contract_revision: int
    takes_embeddings: bool
    def __init__(self, worker_id: _Optional[str] = ..., role: _Optional[_Union[_inference_pb2.Role, str]] = ..., model_names: _Optional[_Iterable[str]] = ..., max_model_len: _Optional[int] = ..., pairing: _Optional[_Mapping[str, str]] = ..., max_requests: _Optional[int] = ..., kv_block_size: _Optional[int] = ..., kv_blocks: _Optional[int] = ..., version: _Optional[str] = ..., kv_shape: _Optional[_Union[KvShape, _Mapping]] = ..., attention_windows: _Optional[_Iterable[int]] = ..., takes_pictures: _Optional[bool] = ..., max_sequences: _Optional[int] = ..., kv_block_bytes: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., dialects: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Mapping[str, str]] = ..., ranks: _Optional[int] = ..., step_tokens: _Optional[int] = ..., lends: _Optional[bool] = ..., prefills_in_turn: _Optional[bool] = ..., kv_groups: _Optional[_Iterable[_Union[KvGroup, _Mapping]]] = ..., in_flight_tokens: _Optional[int] = ..., kv_path: _Optional[_Union[KvPath, _Mapping]] = ..., contract_revision: _Optional[int] = ..., takes_embeddings: _Optional[bool] = ...) -> None: ...

class KvPath(_message.Message):
    __slots__ = ("host_id", "pid_namespace", "gpus", "cuda_ipc", "rdma_networks", "rdma_problems")
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    CUDA_IPC_FIELD_NUMBER: _ClassVar[int]
    RDMA_NETWORKS_FIELD_NUMBER: _ClassVar[int]
    RDMA_PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    host_id: str
    pid_namespace: int
    gpus: _containers.RepeatedScalarFieldContainer[str]
    cuda_ipc: bool
    rdma_networks: _containers.RepeatedScalarFieldContainer[str]
    rdma_problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, host_id: _Optional[str] = ..., pid_namespace: _Optional[int] = ..., gpus: _Optional[_Iterable[str]] = ..., cuda_ipc: _Optional[bool] = ..., rdma_networks: _Optional[_Iterable[str]] = ..., rdma_problems: _Optional[_Iterable[str]] = ...) -> None: ...

class KvGroup(_message.Message):
    __slots__ = ("block_size", "window", "chunk", "state_blocks")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    window: int
    chunk: int
    state_blocks: int
    def __init__(self, block_size: _Optional[int] = ..., window: _Optional[int] = ..., chunk: _Optional[int] = ..., state_blocks: _Optional[int] = ...) -> None: ...

class KvShape(_message.Message):
    __slots__ = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size", "kv_heads", "layout", "converts_layout", "contiguous_heads", "latent", "recurrent")
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    CONVERTS_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    CONTIGUOUS_HEADS_FIELD_NUMBER: _ClassVar[int]
    LATENT_FIELD_NUMBER: _ClassVar[int]
    RECURRENT_FIELD_NUMBER: _ClassVar[int]
    tensor_parallel_size: int
    context_parallel_size: int
    pipeline_parallel_size: int
    kv_heads: int
    layout: str
    converts_layout: str
    contiguous_heads: bool
    latent: bool
    recurrent: bool
    def __init__(self, tensor_parallel_size: _Optional[int] = ..., context_parallel_size: _Optional[int] = ..., pipeline_parallel_size: _Optional[int] = ..., kv_heads: _Optional[int] = ..., layout: _Optional[str] = ..., converts_layout: _Optional[str] = ..., contiguous_heads: _Optional[bool] = ..., latent: _Optional[bool] = ..., recurrent: _Optional[bool] = ...) -> None: ...

class WatchStatusRequest(_message.Message):
    __slots__ = ("router_id", "timeout_seconds", "forget_holders")
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FORGET_HOLDERS_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    timeout_seconds: float
    forget_holders: bool
    def __init__(self, router_id: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., forget_holders: _Optional[bool] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("state", "requests", "running", "waiting", "kv_blocks_used", "engine_silent_seconds", "closing", "backlog", "streams", "speeds", "seen", "cache_resets", "prompt_tokens", "cached_tokens", "holders_seconds", "fetching", "adapters", "uptime_seconds", "tiers", "failing_encoders", "unreached", "holders_told")
    class FailingEncodersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_USED_FIELD_NUMBER: _ClassVar[int]
    ENGINE_SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    CACHE_RESETS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FETCHING_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    FAILING_ENCODERS_FIELD_NUMBER: _ClassVar[int]
    UNREACHED_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_TOLD_FIELD_NUMBER: _ClassVar[int]
    state: WorkerState
    requests: int
    running: int
    waiting: int
    kv_blocks_used: int
    engine_silent_seconds: float
    closing: bool
    backlog: Work
    streams: int
    speeds: Speeds
    seen: _containers.RepeatedCompositeFieldContainer[SeenPrompt]
    cache_resets: int
    prompt_tokens: int
    cached_tokens: int
    holders_seconds: float
    fetching: int
    adapters: AdapterState
    uptime_seconds: float
    tiers: _containers.RepeatedCompositeFieldContainer[Tier]
    failing_encoders: _containers.ScalarMap[str, str]
    unreached: _containers.RepeatedScalarFieldContainer[str]
    holders_told: int
    def __init__(self, state: _Optional[_Union[WorkerState, str]] = ..., requests: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_blocks_used: _Optional[int] = ..., engine_silent_seconds: _Optional[float] = ..., closing: _Optional[bool] = ..., backlog: _Optional[_Union[Work, _Mapping]] = ..., streams: _Optional[int] = ..., speeds: _Optional[_Union[Speeds, _Mapping]] = ..., seen: _Optional[_Iterable[_Union[SeenPrompt, _Mapping]]] = ..., cache_resets: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., holders_seconds: _Optional[float] = ..., fetching: _Optional[int] = ..., adapters: _Optional[_Union[AdapterState, _Mapping]] = ..., uptime_seconds: _Optional[float] = ..., tiers: _Optional[_Iterable[_Union[Tier, _Mapping]]] = ..., failing_encoders: _Optional[_Mapping[str, str]] = ..., unreached: _Optional[_Iterable[str]] = ..., holders_told: _Optional[int] = ...) -> None: ...
