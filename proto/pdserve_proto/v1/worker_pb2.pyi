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
    __slots__ = ("request", "decode_worker_id", "resume", "prefill_id")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DECODE_WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ID_FIELD_NUMBER: _ClassVar[int]
    request: _inference_pb2.GenerateRequest
    decode_worker_id: str
    resume: Continuation
    prefill_id: str
    def __init__(self, request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., decode_worker_id: _Optional[str] = ..., resume: _Optional[_Union[Continuation, _Mapping]] = ..., prefill_id: _Optional[str] = ...) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ("prompt", "deltas", "continuation", "media_needed", "media_processed")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_FIELD_NUMBER: _ClassVar[int]
    MEDIA_NEEDED_FIELD_NUMBER: _ClassVar[int]
    MEDIA_PROCESSED_FIELD_NUMBER: _ClassVar[int]
    prompt: _inference_pb2.PromptInfo
    deltas: _containers.RepeatedCompositeFieldContainer[_inference_pb2.ChoiceDelta]
    continuation: Continuation
    media_needed: bool
    media_processed: int
    def __init__(self, prompt: _Optional[_Union[_inference_pb2.PromptInfo, _Mapping]] = ..., deltas: _Optional[_Iterable[_Union[_inference_pb2.ChoiceDelta, _Mapping]]] = ..., continuation: _Optional[_Union[Continuation, _Mapping]] = ..., media_needed: _Optional[bool] = ..., media_processed: _Optional[int] = ...) -> None: ...

class AbandonRequest(_message.Message):
    __slots__ = ("prefill_id",)
    PREFILL_ID_FIELD_NUMBER: _ClassVar[int]
    prefill_id: str
    def __init__(self, prefill_id: _Optional[str] = ...) -> None: ...

class AbandonResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("request_id", "continuation", "request", "arrival_micros")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CONTINUATION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_MICROS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    continuation: Continuation
    request: _inference_pb2.GenerateRequest
    arrival_micros: int
    def __init__(self, request_id: _Optional[str] = ..., continuation: _Optional[_Union[Continuation, _Mapping]] = ..., request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., arrival_micros: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("media_processed", "prompt", "plan")
    MEDIA_PROCESSED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    media_processed: int
    prompt: _inference_pb2.PromptInfo
    plan: bytes
    def __init__(self, media_processed: _Optional[int] = ..., prompt: _Optional[_Union[_inference_pb2.PromptInfo, _Mapping]] = ..., plan: _Optional[bytes] = ...) -> None: ...

class DecodeManyRequest(_message.Message):
    __slots__ = ("call_id", "start", "cancel", "trace_context")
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
    TRACE_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    start: DecodeRequest
    cancel: bool
    trace_context: _containers.ScalarMap[str, str]
    def __init__(self, call_id: _Optional[int] = ..., start: _Optional[_Union[DecodeRequest, _Mapping]] = ..., cancel: _Optional[bool] = ..., trace_context: _Optional[_Mapping[str, str]] = ...) -> None: ...

class DecodeManyResponse(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[DecodeEvent]
    def __init__(self, events: _Optional[_Iterable[_Union[DecodeEvent, _Mapping]]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("handoffs",)
    HANDOFFS_FIELD_NUMBER: _ClassVar[int]
    handoffs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, handoffs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("worker_id", "role", "model_names", "max_model_len", "pairing", "max_requests", "kv_block_size", "kv_blocks", "version")
    class PairingEntry(_message.Message):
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
    worker_id: str
    role: _inference_pb2.Role
    model_names: _containers.RepeatedScalarFieldContainer[str]
    max_model_len: int
    pairing: _containers.ScalarMap[str, str]
    max_requests: int
    kv_block_size: int
    kv_blocks: int
    version: str
    def __init__(self, worker_id: _Optional[str] = ..., role: _Optional[_Union[_inference_pb2.Role, str]] = ..., model_names: _Optional[_Iterable[str]] = ..., max_model_len: _Optional[int] = ..., pairing: _Optional[_Mapping[str, str]] = ..., max_requests: _Optional[int] = ..., kv_block_size: _Optional[int] = ..., kv_blocks: _Optional[int] = ..., version: _Optional[str] = ...) -> None: ...

class WatchStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("state", "requests", "running", "waiting", "kv_blocks_used")
    STATE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_USED_FIELD_NUMBER: _ClassVar[int]
    state: WorkerState
    requests: int
    running: int
    waiting: int
    kv_blocks_used: int
    def __init__(self, state: _Optional[_Union[WorkerState, str]] = ..., requests: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_blocks_used: _Optional[int] = ...) -> None: ...
