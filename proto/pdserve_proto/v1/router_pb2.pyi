from pdserve_proto.v1 import worker_pb2 as _worker_pb2
from pdserve_proto.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProbeRequest(_message.Message):
    __slots__ = ("request", "prefill_worker_id", "decode_worker_id", "resume_after_tokens", "tier", "encoder_worker_id")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PREFILL_WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    DECODE_WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    RESUME_AFTER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    ENCODER_WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    request: _inference_pb2.GenerateRequest
    prefill_worker_id: str
    decode_worker_id: str
    resume_after_tokens: int
    tier: str
    encoder_worker_id: str
    def __init__(self, request: _Optional[_Union[_inference_pb2.GenerateRequest, _Mapping]] = ..., prefill_worker_id: _Optional[str] = ..., decode_worker_id: _Optional[str] = ..., resume_after_tokens: _Optional[int] = ..., tier: _Optional[str] = ..., encoder_worker_id: _Optional[str] = ...) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("members", "version", "unready", "models", "open_requests", "queued", "default_model", "config_problem")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UNREADY_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    OPEN_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_MODEL_FIELD_NUMBER: _ClassVar[int]
    CONFIG_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    version: str
    unready: str
    models: _containers.RepeatedScalarFieldContainer[str]
    open_requests: int
    queued: int
    default_model: str
    config_problem: str
    def __init__(self, members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., version: _Optional[str] = ..., unready: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ..., open_requests: _Optional[int] = ..., queued: _Optional[int] = ..., default_model: _Optional[str] = ..., config_problem: _Optional[str] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("address", "role", "info", "status", "left_out", "partners", "mismatches", "out", "failing_partners", "leaving", "failing_adapters")
    class MismatchesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FailingPartnersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FailingAdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    PARTNERS_FIELD_NUMBER: _ClassVar[int]
    MISMATCHES_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    FAILING_PARTNERS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    FAILING_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    address: str
    role: _inference_pb2.Role
    info: _worker_pb2.WorkerInfo
    status: _worker_pb2.WorkerStatus
    left_out: str
    partners: _containers.RepeatedScalarFieldContainer[str]
    mismatches: _containers.ScalarMap[str, str]
    out: bool
    failing_partners: _containers.ScalarMap[str, str]
    leaving: bool
    failing_adapters: _containers.ScalarMap[str, str]
    def __init__(self, address: _Optional[str] = ..., role: _Optional[_Union[_inference_pb2.Role, str]] = ..., info: _Optional[_Union[_worker_pb2.WorkerInfo, _Mapping]] = ..., status: _Optional[_Union[_worker_pb2.WorkerStatus, _Mapping]] = ..., left_out: _Optional[str] = ..., partners: _Optional[_Iterable[str]] = ..., mismatches: _Optional[_Mapping[str, str]] = ..., out: _Optional[bool] = ..., failing_partners: _Optional[_Mapping[str, str]] = ..., leaving: _Optional[bool] = ..., failing_adapters: _Optional[_Mapping[str, str]] = ...) -> None: ...
