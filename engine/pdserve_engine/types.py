"""The values that cross the engine seam."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from pdserve_engine.sealed import digest

Modality = Literal["image", "video", "audio"]


class Media(Struct, frozen=True):
    modality: Modality
    source: str | bytes
    """A URL, or the file itself."""


class LoadedMedia(Struct, frozen=True):
    modality: Modality
    data: bytes
    digest: str
    frame_list: bool = False
    """vLLM's `video/jpeg` form: `data` is base64 pictures with commas between them."""


class Request(Struct, frozen=True):
    """A caller's request. Mappings use OpenAI's and vLLM's names, and hold only what the caller set."""

    prompt: str | list[int] | None
    chat: Mapping[str, Any] | None
    """`messages`, `tools` and so on. A media part is `{"media": i}`, an index into `media`."""
    options: Mapping[str, Any]
    media: Sequence[Media] = ()


class Plan(Struct, frozen=True, kw_only=True):
    """The resolved request. With the token ids, it lets any paired worker go on with the answer."""

    n: int
    max_tokens: int
    min_tokens: int = 0
    seed: int | None = None
    replay: bool = False
    """Sampling keeps state, so a resume generates again from the prompt."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop: Sequence[str] = ()
    include_stop: bool = False
    echo_only: bool = False
    """The caller wants the prompt back and no answer."""
    cache_salt: str | None = None
    media_digests: Sequence[str] = ()
    engine: Mapping[str, Any] = {}
    """The engine's own share: sampling options and the parsers' inputs."""

    def kv_digest(self, token_ids: Sequence[int]) -> str:
        """Names the KV that these tokens produce under this plan."""
        context = repr((self.cache_salt, list(self.media_digests))).encode()
        return digest(context + array("I", token_ids).tobytes())


class Prompt(Struct, frozen=True):
    """A request that is ready to run."""

    plan: Plan
    token_ids: list[int]
    media: Any = None
    """The engine's own form of the media, processed or restored from an identity."""
    echo: str = ""


class Transfer(Struct, frozen=True):
    """KV that a prefill engine holds."""

    params: Mapping[str, Any]
    """The engine's own description of where it lies."""
    expires_at: float
    """Seconds since 1970. A load that ends later may have read other requests' blocks."""


class Job(Struct, frozen=True):
    """One choice's run on an engine."""

    prompt: Prompt
    index: int = 0
    continued: Sequence[int] = ()
    """Tokens of the answer that the engine takes as part of the prompt."""
    priority: int = 0
    trace_headers: Mapping[str, str] | None = None

    @property
    def token_ids(self) -> list[int]:
        return [*self.prompt.token_ids, *self.continued]

    @property
    def max_tokens(self) -> int:
        return self.prompt.plan.max_tokens - len(self.continued)

    @property
    def min_tokens(self) -> int:
        return max(0, self.prompt.plan.min_tokens - len(self.continued))

    @property
    def seed(self) -> int | None:
        seed = self.prompt.plan.seed
        return None if seed is None else (seed + self.index + 2**63) % 2**64 - 2**63


class Candidate(Struct, frozen=True, gc=False):
    token_id: int
    logprob: float | None
    rank: int


Row = Sequence[Candidate]
"""The token at a position, then its alternatives."""


class Output(Struct, gc=False):
    """The tokens that an engine added to a job."""

    token_ids: Sequence[int]
    rows: Sequence[Row] = ()
    stopped: bool = False
    """The last token is the end of the sequence or a stop token."""
    stop_token_id: int | None = None
    cached_tokens: int = 0
    prompt_rows: Sequence[Row] = ()
    """For the prompt from its second token on."""


class Prefilled(Struct, frozen=True):
    output: Output
    transfer: Transfer | None
    token_usable: bool
    """The sampled token is the one that a single server would have sampled."""


class Facts(Struct, frozen=True):
    model_names: Sequence[str]
    max_model_len: int
    vocab_size: int
    block_size: int
    blocks: int
    pairing: Mapping[str, str]
    prompt_blocks: int
    """How many blocks' worth of tokens one request can be sure to hold."""
    shares_prefixes: bool = True
    """Whether a request's choices share their prompt's full blocks."""


class Load(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
