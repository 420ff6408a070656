"""Takes embeddings into an engine and out of it, as vLLM's connector for its encoder cache.

They come in as one more field of a request's media item, so each request owns its own and none can be missing. They go
out from the first rank, to the worker's own process on an encoder, and otherwise to the folder.
"""

import functools
import logging
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
import zmq
from vllm.config import ECTransferConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata, ECConnectorRole
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalFieldElem, MultiModalKwargsItem
from vllm.platforms import current_platform

from pdserve_engine.folder import Folder
from pdserve_engine.process.threads import Threads

logger = logging.getLogger(__name__)

FIELD = "pdserve_embeddings"

_TRAILER_BYTES = 64
# Embeddings stay on the GPU until they have been written, so no more than these wait for the disk.
_MOST_WAITING_BYTES = 256 << 20


def settings(role: str) -> ECTransferConfig:
    return ECTransferConfig(ec_connector=Connector.__name__, ec_connector_module_path=__name__, ec_role=role)


def key(mm_hash: str) -> bytes:
    """The name of an item's embeddings in the folder."""
    return f"embeddings {mm_hash}".encode()


def pack(tensor: Any) -> bytearray:
    """The numbers come first, so that they are aligned and need no copy to be read."""
    data = bytearray(tensor.nbytes + _TRAILER_BYTES)
    torch.frombuffer(data, dtype=tensor.dtype, count=tensor.numel()).copy_(tensor.flatten())
    trailer = msgspec.json.encode((str(tensor.dtype).removeprefix("torch."), [*tensor.shape]))
    data[-_TRAILER_BYTES:] = trailer.ljust(_TRAILER_BYTES)
    return data


def attached(identity: Any, packed: bytearray | memoryview) -> Any:
    """A media item for the engine, from the fields of its identity and its packed embeddings."""
    dtype, shape = msgspec.json.decode(packed[-_TRAILER_BYTES:], type=tuple[str, list[int]])
    tensor = torch.frombuffer(memoryview(packed)[:-_TRAILER_BYTES], dtype=getattr(torch, dtype)).view(shape)
    element = MultiModalFieldElem(data=tensor, field=MultiModalFieldConfig.batched("").field)
    return MultiModalKwargsItem({**identity, FIELD: element})


@dataclass
class _Step(ECConnectorMetadata):  # type: ignore[misc]
    embeddings: dict[str, Any]


class Connector(ECConnectorBase):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config, role)
        self.__by_request: dict[str, dict[str, Any]] = {}
        self.__considered: dict[str, Any] = {}
        self.__step: dict[str, Any] = {}
        self.__waiting: dict[str, int] = {}
        self.__socket: Any = None
        self.__folder: Folder | None = None
        self.__thread: Threads | None = None
        if role == ECConnectorRole.WORKER and self.is_producer and get_tensor_model_parallel_rank() == 0:
            given = vllm_config.ec_transfer_config.ec_connector_extra_config
            self.__thread = Threads(1, "embeddings")
            if self.is_consumer:
                self.__folder = Folder(*given["folder"])
            else:
                self.__socket = zmq.Context.instance().socket(zmq.PUSH)
                self.__socket.connect(given["address"])

    def take_from(self, request: Any) -> None:
        """Moves a new request's embeddings here, or the ranks would get them twice. Any of a wrong size are dropped."""
        for number, feature in enumerate(request.mm_features):
            if feature.data and FIELD in feature.data:
                tensor = feature.data[FIELD].data
                feature.data = MultiModalKwargsItem(
                    {name: each for name, each in feature.data.items() if name != FIELD}
                )
                if len(tensor) == request.get_num_encoder_embeds(number):
                    self.__by_request.setdefault(request.request_id, {})[feature.identifier] = tensor

    def consider(self, request: Any) -> None:
        """Says which request `has_cache_item` will be asked about, since vLLM names only the item."""
        self.__considered = self.__by_request.get(request.request_id, {})

    def has_cache_item(self, identifier: str) -> bool:
        return identifier in self.__considered

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        own, name = self.__by_request.get(request.request_id, {}), request.mm_features[index].identifier
        if name in own:
            self.__step[name] = own[name]

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        step, self.__step, self.__considered = _Step(self.__step), {}, {}
        return step

    def request_finished(self, request: Any) -> tuple[bool, None]:
        self.__by_request.pop(request.request_id, None)
        return False, None

    def start_load_caches(self, encoder_cache: dict[str, Any], **_: Any) -> None:
        for name, tensor in self._get_connector_metadata().embeddings.items():
            encoder_cache[name] = tensor.to(current_platform.device_type, non_blocking=True)

    def save_caches(self, encoder_cache: dict[str, Any], mm_hash: str, **_: Any) -> None:
        if not self.__thread or (self.__folder and sum(self.__waiting.copy().values()) > _MOST_WAITING_BYTES):
            return
        tensor = encoder_cache[mm_hash]
        computed = None if tensor.is_cpu else torch.accelerator.current_stream().record_event()
        self.__waiting[mm_hash] = tensor.nbytes
        self.__thread.submit(functools.partial(self.__send, mm_hash, tensor, computed))

    def __send(self, mm_hash: str, tensor: Any, computed: Any) -> None:
        try:
            if computed:
                computed.synchronize()
            if self.__socket:
                self.__socket.send_multipart([mm_hash.encode(), pack(tensor)], copy=False)
            elif self.__folder and not self.__folder.has(key(mm_hash)):
                self.__folder.write(key(mm_hash), pack(tensor))
        except Exception:  # Nobody reads this thread's results.
            logger.exception("an item's embeddings could not be passed on")
        finally:
            self.__waiting.pop(mm_hash, None)
