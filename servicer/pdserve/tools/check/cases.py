"""The requests that a pair of workers is tried with."""

import random
import secrets
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pdserve.client import chat
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

# Prompts are runs of this text's tokens. A model is surer of words than of random ids, so its logprobs are less noisy.
SOURCE_TEXT = (
    "The ferry left at seven, before the fog had lifted. A woman in a green coat counted the gulls on the rail "
    "and wrote the number in a book. Below deck, two engineers argued about a pump that had failed twice that winter. "
    "Nobody noticed the dog until it barked at the lighthouse, and by then the island was close enough to smell."
)
ANSWER_TOKENS = 8
_RUN_TOKENS = 5
_ALTERNATIVES = 3
_RESUME_AFTER = 3
_CHUNK_TOKENS = 256
_PICTURE_SIDE, _TILE = 224, 28


@dataclass(frozen=True)
class Case:
    """One kind of request. Each try of it has another prompt."""

    tokens: int = 0
    """The prompt's length in tokens, or 0 for a picture and a question."""
    seeded: bool = False
    choices: int = 1
    resumed: bool = False
    tier: str = ""
    """The tier that its prompt's KV has to come from."""
    encoder: str = ""
    """The address of the encoder that its picture has to go through."""

    @property
    def name(self) -> str:
        parts = [f"{self.tokens} tokens" if self.tokens else "a picture", "seeded" if self.seeded else "greedy"]
        parts += [f"from {self.tier}"] * bool(self.tier) + [f"by the encoder {self.encoder}"] * bool(self.encoder)
        return ", ".join(parts + [f"{self.choices} choices"] * (self.choices > 1) + ["resumed"] * self.resumed)

    @property
    def resume_after_tokens(self) -> int:
        return _RESUME_AFTER if self.resumed else 0

    def request(self, source: Sequence[int], number: int) -> pb.GenerateRequest:
        """Builds the request of try `number`, the same every time. `source` is `SOURCE_TEXT` as the model's tokens."""
        draws = random.Random(f"{self.name} {number}")
        if self.tokens:
            request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=_prompt(source, self.tokens, draws)))
        else:
            # Prefill sends an encoder no picture that it remembers. A reader ignores what follows a PNG.
            trailer = secrets.token_bytes(16) * bool(self.encoder)
            request = chat("Describe this picture.", images=[_picture(draws) + trailer])
        sampling = request.sampling
        sampling.n, sampling.max_tokens, sampling.ignore_eos = self.choices, ANSWER_TOKENS, True
        sampling.temperature = float(self.seeded)
        if self.seeded:
            sampling.seed = draws.getrandbits(31)
        request.output.logprobs = _ALTERNATIVES
        return request


def from_tiers(info: wb.WorkerInfo, tiers: Sequence[wb.Tier]) -> Iterator[Case]:
    """A case for each tier. Tiers keep whole chunks, so its prompt has a few, and reaches past a small window."""
    length = 3 * max(_CHUNK_TOKENS, info.kv_block_size) + 5
    return (Case(length, tier=tier.name) for tier in tiers)


def _prompt(source: Sequence[int], length: int, draws: random.Random) -> list[int]:
    ids = [source[0]]  # The model may expect every prompt to start with this token.
    while len(ids) < length:
        start = draws.randrange(1, len(source) - _RUN_TOKENS)
        ids += source[start : start + _RUN_TOKENS]
    return ids[:length]


def _picture(draws: random.Random) -> bytes:
    """A PNG of coloured tiles. The base install has no imaging library."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    across = range(_PICTURE_SIDE // _TILE)
    rows = b"".join((b"\0" + b"".join(draws.randbytes(3) * _TILE for _ in across)) * _TILE for _ in across)
    header = struct.pack(">IIBBBBB", _PICTURE_SIDE, _PICTURE_SIDE, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def _edges(info: wb.WorkerInfo) -> set[int]:
    block = info.kv_block_size
    edges = {1, block, 2 * block}
    for window in info.attention_windows:
        # At these lengths the window fills, it leaves each of its first two blocks, and the prompt next ends a block.
        edges |= {window, window + block - 1, window + 2 * block - 1, (window // block + 1) * block}
    return edges


def cases(info: wb.WorkerInfo) -> Iterator[Case]:
    # A hand-off may stop a token short of the prompt, so each edge has a second length after it.
    lengths = sorted({edge + step for edge in _edges(info) for step in (-1, 0, 1, 2)} - {0})
    for length in lengths:
        yield from (Case(length), Case(length, seeded=True))
    if info.takes_pictures:
        yield from (Case(), Case(seeded=True), Case(resumed=True))
    yield Case(info.kv_block_size + 5, seeded=True, choices=3)
    for edge in sorted(_edges(info)):
        if edge > _RESUME_AFTER + 2:  # The resumed prompt ends on the edge.
            yield Case(edge - _RESUME_AFTER, resumed=True)
