"""The values that pass between a worker and its engine."""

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
    """A URL, or the file itself. None means that the item was sent earlier, with this `uuid`."""
    uuid: str = ""


class LoadedMedia(Struct, frozen=True):
    """A media item's file, fetched and not yet decoded."""

    modality: Modality
    data: bytes
    digest: str
    frame_list: bool = False
    """Whether `data` is in vLLM's `video/jpeg` form: base64 pictures with commas between them."""


class Request(Struct, frozen=True):
    """A caller's request, as the fields of an HTTP body. None of them is null, and a reader may change them."""

    dialect: str
    fields: dict[str, Any]
    typed: bool = False
    """Whether the request came in the contract's own messages, so that no HTTP reply is written for it."""


class Reading(Struct, frozen=True):
    """A request that an engine has read, and whose media is yet to be fetched."""

    request: Request
    body: Any
    """The request in the engine's own form."""
    media: Sequence[Media] = ()
    ignored: Sequence[str] = ()
    """The fields that the engine does not know."""
    names: Mapping[str, str] = {}
    """Maps the engine's name for a field to the caller's name, which error messages use."""
    extra: Any = None
    """Anything else that the dialect's reader keeps from reading until rendering."""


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
    """Whether the worker has a reasoning parser."""
    reasoning_ended: bool | None


class Adapter(Struct, frozen=True):
    name: str
    weights: str
    """A digest of the adapter's weights."""


class AdapterFiles(Struct, frozen=True):
    """Where an adapter's weights are."""

    name: str
    path: str
    is_3d: bool = False


class Plan(Struct, frozen=True, kw_only=True):
    """The resolved request. With the token ids, it lets any paired worker go on with the answer."""

    n: int
    max_tokens: int
    min_tokens: int = 0
    seed: int | None = None
    stateful: bool = False
    """Whether sampling tells answer from prompt, or counts its draws. If so, decode samples every token itself."""
    logprobs: int | None = None
    """How many alternatives to give for each token. -1 means all that the engine reports."""
    prompt_logprobs: int | None = None
    stop: Sequence[str] = ()
    include_stop: bool = False
    echo_only: bool = False
    """Whether the caller wants only the prompt back, and no answer."""
    whole: bool = False
    """Whether the caller reads the answer only at its end, so that a parser can be given all the text at once."""
    cache_salt: str | None = None
    media_digests: Sequence[str] = ()
    """A digest for each media item, over its file and the request's options for processing it."""
    file_digests: Sequence[str] = ()
    adapter: Adapter | None = None
    affinity: int = 0
    """A number that is the same for every turn of a conversation, and keeps the turns on one rank."""
    priority: int = 0
    """The priority that the caller asked for."""
    session_id: str | None = None
    sampling: Mapping[str, Any] = {}
    """Every other sampling option that is not at its default, by the engine's own names."""
    parsing: Parsing | None = None

    def kv_digest(self, *token_ids: Sequence[int]) -> str:
        """Names the KV that these tokens, one list after another, produce under this plan."""
        context = repr((self.cache_salt, list(self.media_digests), self.adapter)).encode()
        return digest(b"".join([context, *(array("I", part) for part in token_ids)]))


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
    """The request's fields that the engine does not know."""


class Transfer(Struct, frozen=True):
    """KV that a prefill engine holds."""

    params: Mapping[str, Any]
    """The engine's own description of where the KV lies."""
    held_since: float
    """When the lease began, by the holder's `perf_counter`. No other host's clock need agree with it."""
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
    """The data-parallel rank that has room for the job. With None, the engine chooses."""
    chunk_tokens: int = 0
    """The prompt tokens that a step may compute while other jobs stream. With 0, the engine's own limit applies."""
    tier: str = ""
    """The tier that a check tests: `ram` or `disk`. The job finds its prompt's KV in that tier or nowhere."""

    @property
    def token_ids(self) -> list[int]:
        """The prompt and the answer so far. The list may be the prompt's own, so it must not be changed."""
        return [*self.prompt.token_ids, *self.continued] if self.continued else self.prompt.token_ids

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
    """Whether the last token is the end of the sequence or a stop token."""
    stop_token_id: int | None = None
    cached_tokens: int = 0
    prompt_rows: Sequence[Row] = ()
    """The logprobs of the prompt, from its second token on."""
    created_cache_tokens: int = 0
    repeated: bool = False
    """Whether the job stopped because the answer repeats itself. Its last token is then an ordinary one."""


class Prefilled(Struct, frozen=True):
    """A computed prompt's first token, and the KV that is held for decode."""

    output: Output
    transfer: Transfer | None
    token_usable: bool
    """Whether the sampled token is the one that a single server would have sampled."""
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


class TierLoad(Struct, frozen=True):
    """A store of KV beyond the engine's own cache. Mirrors `Tier` in the contract, which describes each field."""

    name: str
    id: str = ""
    size_bytes: int = 0
    size_tokens: int = 0
    used_bytes: int = 0
    hit_tokens: int = 0
    token_seconds: float = 0


class Encoded(Struct, frozen=True):
    """A media item that has been processed and encoded, in forms that only engines read."""

    identity: bytes
    embeddings: Mapping[str, bytearray | memoryview]


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What rendering needs to know of the model."""

    model_names: Sequence[str]
    max_model_len: int
    vocab_size: int
    pairing: Mapping[str, str]
    """What two workers have to agree on to serve a request together."""
    takes_pictures: bool = True
    takes_embeddings: bool = False
    """Whether the engine can use what an encoder has made of a media item."""
    dialects: Sequence[str] = ()
    adapters: Mapping[str, str] = {}
    """The digest of the weights of each LoRA adapter that the engine started with, by its name."""


class Facts(ModelFacts, frozen=True, kw_only=True):
    """The facts about a generating engine that do not change while it runs."""

    block_size: int
    blocks: int
    """The number of KV blocks, summed over all ranks."""
    footprint: Footprint
    shares_prefixes: bool = True
    """Whether a request's choices share their prompt's full blocks."""
    kv_shape: KvShape = KvShape()
    attention_windows: Sequence[int] = ()
    sequences: int = 1 << 20
    """How many jobs the engine runs at once, over all ranks."""
    watermark: float = 0
    """The share of its blocks that the engine keeps free when it starts a job."""
    ranks: int = 1
    step_tokens: int = 0
    """The most prompt tokens that one step computes. 0 means that a step computes whole prompts."""
    generates: bool = True
    """Whether the engine can generate whole answers, even if its role is prefill."""

    @property
    def rank_blocks(self) -> int:
        return self.blocks // self.ranks


class EngineLoad(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    silent_seconds: float = 0
    """How long the engine has left a question unanswered, if it can tell."""
    ranks: Sequence["EngineLoad"] = ()
    """Each data-parallel rank's part. An engine with one rank may leave this empty."""
    work: float = 0
    """A number that keeps changing for as long as the engine computes something."""
    block_hashes: Mapping[str, int] = {}
    """How many hashes of KV blocks have been a `hit` in the engine's memory of them, and how many a `miss`."""
    tiers: Sequence[TierLoad] = ()
