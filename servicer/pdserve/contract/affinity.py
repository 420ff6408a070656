"""Names a request's conversation, so that its turns meet the same data-parallel rank."""

import hashlib
from collections.abc import Iterable, Iterator

from pdserve_proto.v1 import inference_pb2 as pb

KEY_LENGTH = 4096


def sample(data: bytes | memoryview) -> bytes:
    """Evenly spaced bytes of the data, which tell a large message from others at a fixed cost."""
    return bytes(data[:: max(1, len(data) // KEY_LENGTH)])


def _part_key(part: pb.Part) -> bytes:
    """Media is known by its id if it has one, since a later turn may leave out its source."""
    uuid = part.image.uuid or part.video.uuid or part.audio.uuid
    return uuid.encode() or sample(part.SerializeToString(deterministic=True))


def _key_parts(request: pb.GenerateRequest) -> Iterator[bytes]:
    if request.prompt_cache_key:
        yield request.prompt_cache_key.encode()
        return
    yield request.text[:KEY_LENGTH].encode()
    yield repr(request.token_ids.ids[: KEY_LENGTH // 4]).encode()
    for message in request.chat.messages:
        yield from (message.role.encode(), *map(_part_key, message.parts))
        if message.role == "user":
            return


def key_of(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).digest()


def affinity_key(request: pb.GenerateRequest) -> bytes:
    """A key that is the same for every turn of a conversation."""
    return key_of(_key_parts(request))
