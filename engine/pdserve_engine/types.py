"""The values that cross the engine seam."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from pdserve_engine.envelope import digest
from pdserve_engine.footprint import Footprint

Modality = Literal["image", "video", "audio"]


class Media(Struct, frozen=True):
    """A media item as a request gives it."""

    modality: Modality
    source: str | bytes | None
    """A URL, or the file itself. None: it was sent earlier, with this `uuid`."""
    uuid: str = ""


class LoadedMedia(Struct, frozen=True):
    """A media item's file, fetched and not yet decoded."""

    modality: Modality
    data: bytes
    digest: str
    frame_list: bool = False
    """vLLM's `video/jpeg` form: `data` is base64 pictures with commas between them."""


class Request(Struct, frozen=True):
    """A caller's request, as the fields of an HTTP body. None of them is null, and a reader may change them."""

    dialect: str
    fields: dict[str, Any]
    typed: bool = False
    """It came in the contract's own messages, so no HTTP reply is written for it."""


class Reading(Struct, frozen=True):
    """A request that an engine has read, and whose media is yet to be fetched."""

    request: Request
    body: Any
    """The engine's own form of it."""
    media: Sequence[Media] = ()
    ignored: Sequence[str] = ()
    """The fields that the engine does not know."""
    names: Mapping[str, str] = {}
    """For errors: what the caller's request calls a field, by the engine's name for it."""
    extra: Any = None
    """What else its dialect keeps from reading to rendering."""


class Inspected(Struct, frozen=True):
    """A request that was rendered for its caller to see."""

    token_ids: Sequence[int]
    reply: bytes = b""
    """The HTTP reply's body."""


class Parsing(Struct, frozen=True, kw_only=True, eq=False, weakref=True):
    """What a worker needs to split an answer into reasoning, text and tool calls."""

    dialect: str
    request: Mapping[str, Any]
    """The request as far as parsers read it, in the form that its dialect chose."""
    template_kwargs: Mapping[str, Any]
    call_id_seed: str
    reasons: bool
    """There is a reasoning parser."""
    reasoning_ended: bool | None


class Adapter(Struct, frozen=True):
    """A LoRA adapter."""

    name: str
    weights: str
    """A digest of them."""


class Plan(Struct, frozen=True, kw_only=True):
    """The resolved request. With the token ids, it lets any paired worker go on with the answer."""

    n: int
    max_tokens: int
    min_tokens: int = 0
    seed: int | None = None
    stateful: bool = False
    """Sampling tells the answer from the prompt or counts its draws, so decode samples every token."""
    logprobs: int | None = None
    """How many alternatives to give. -1: all that the engine reports."""
    prompt_logprobs: int | None = None
    stop: Sequence[str] = ()
    include_stop: bool = False
    echo_only: bool = False
    """The caller wants the prompt back and no answer."""
    whole: bool = False
    """The caller reads the answer only once it has ended, so a parser is given all of its text at once."""
    cache_salt: str | None = None
    media_digests: Sequence[str] = ()
    """Each covers an item's file, and the request's options for processing it."""
    file_digests: Sequence[str] = ()
    adapter: Adapter | None = None
    affinity: int = 0
    """The same for every turn of a conversation."""
    priority: int = 0
    """The caller's."""
    session_id: str | None = None
    sampling: Mapping[str, Any] = {}
    """Every other sampling option that is not at its default, by the engine's own names."""
    parsing: Parsing | None = None

    def kv_digest(self, token_ids: Sequence[int]) -> str:
        """Names the KV that these tokens produce under this plan."""
        context = repr((self.cache_salt, list(self.media_digests), self.adapter)).encode()
        return digest(context + array("I", token_ids).tobytes())


class Prompt(Struct, frozen=True):
    """A request that is ready to run."""

    plan: Plan
    token_ids: list[int]
    media: Any = None
    """The engine's own form of the media, processed or restored from an identity."""
    echo: str = ""
    reply: bytes = b""
    """JSON for the writer of the HTTP reply."""
    ignored: Sequence[str] = ()
    """As `Reading.ignored`."""


class Transfer(Struct, frozen=True):
    """KV that a prefill engine holds."""

    params: Mapping[str, Any]
    """The engine's own description of where it lies."""
    held_since: float
    """By the holder's `perf_counter`, which no other host's clock need agree with."""
    seconds: float
    """A load that ends more than this after `held_since` may have read other requests' blocks."""


class Job(Struct, frozen=True):
    """One choice's run on an engine."""

    prompt: Prompt
    index: int = 0
    continued: Sequence[int] = ()
    """The tokens of the answer that the caller already has."""
    priority: int = 0
    trace_headers: Mapping[str, str] | None = None
    rank: int | None = None
    """The data-parallel rank that has room for it. None: the engine chooses."""

    @property
    def token_ids(self) -> list[int]:
        return [*self.prompt.token_ids, *self.continued]

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + len(self.continued)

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
    """A token that could stand at a position."""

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
    created_cache_tokens: int = 0
    repeated: bool = False
    """With `stopped`: the last token is an ordinary one, at which the answer was found to repeat itself."""


class Prefilled(Struct, frozen=True):
    """A computed prompt's first token, and the KV that is held for decode."""

    output: Output
    transfer: Transfer | None
    token_usable: bool
    """The sampled token is the one that a single server would have sampled."""
    kv_bytes: int = 0
    """The size of the transfer."""


class KvShape(Struct, frozen=True):
    """How an engine's KV is spread over its ranks. Mirrors `KvShape` in the contract, which describes each field."""

    tensor_parallel_size: int = 1
    context_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    kv_heads: int = 1
    layout: str = ""
    converts_layout: str = ""
    contiguous_heads: bool = True
    latent: bool = False
    recurrent: bool = False


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What rendering needs to know of the model."""

    model_names: Sequence[str]
    max_model_len: int
    vocab_size: int
    pairing: Mapping[str, str]
    """What two workers have to agree on to serve a request together."""
    takes_pictures: bool = True
    dialects: Sequence[str] = ()
    adapters: Mapping[str, str] = {}
    """The digest of each LoRA adapter's weights, by its name."""


class Facts(ModelFacts, frozen=True, kw_only=True):
    """What holds for the life of an engine that generates."""

    block_size: int
    blocks: int
    """Over all ranks."""
    footprint: Footprint
    shares_prefixes: bool = True
    """Whether a request's choices share their prompt's full blocks."""
    kv_shape: KvShape = KvShape()
    attention_windows: Sequence[int] = ()
    sequences: int = 1 << 20
    """How many jobs it runs at once, over all ranks."""
    watermark: float = 0
    """The share of its blocks that it keeps free when it starts a job."""
    ranks: int = 1
    step_tokens: int = 0
    """The most prompt tokens that one step computes. 0: whole prompts."""
    generates: bool = True
    """It can give whole answers, even as a prefill engine."""

    @property
    def rank_blocks(self) -> int:
        return self.blocks // self.ranks


class EngineLoad(Struct, frozen=True):
    """How busy an engine is."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    silent_seconds: float = 0
    """How long the engine has left a question unanswered, if it can tell."""
    ranks: Sequence["EngineLoad"] = ()
    """Each data-parallel rank's part. An engine with one rank may leave this empty."""
