"""What a worker needs of an engine. Failures are raised as `ServeError`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from pdserve_engine.memory import MediaMemory
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.token_memory import TokenMemory
from pdserve_engine.types import (
    Adapter,
    AdapterFiles,
    Encoded,
    EngineLoad,
    Facts,
    Inspected,
    Job,
    LoadedMedia,
    ModelFacts,
    Output,
    Prefilled,
    Prompt,
    Reading,
    Request,
    Transfer,
)

Health = Literal["ok", "stalled", "dead"]

# Some engines cannot take a prompt of only a token or two.
WARM_UP_PROMPT = "Warm up before the first caller comes."


class Stream(Protocol):
    """One submitted job's outputs."""

    async def next(self) -> Output:
        """Waits for more tokens. It must not be called once the job has stopped or reached its length."""

    async def pump(self, take: Callable[[Output], bool]) -> None:
        """Gives `take` each further output until it returns true. Unlike `next`, it wakes no task per token."""

    def close(self) -> None:
        """Stops the job, and settles its transfer if it has not been read."""


class Early(Protocol):
    """Computes a prompt's beginning while the rest of its media is still being fetched or processed."""

    tokens: int
    """The length of the longest beginning that it has been given."""

    def is_wanted(self) -> bool:
        """Whether the engine has nothing better to do."""

    async def compute(self, token_ids: list[int], media: Any) -> None:
        """Computes this beginning's KV. It never fails, and the work goes on if the call is cancelled."""


class Aids(NamedTuple):
    """What may shorten a rendering. The prompt is the same with them and without."""

    encode: Callable[[LoadedMedia, int], Awaitable[Encoded | None]] | None = None
    """Encodes a new item, given its count of pixels. It returns None if the renderer is to process the item itself."""
    early: Early | None = None


NO_AIDS = Aids()


class Renderer(Protocol):
    """Turns requests into prompts, and tokens into text. It needs the model's files, but no weights and no KV cache."""

    memory: MediaMemory
    token_memory: TokenMemory

    async def read(self, request: Request) -> Reading:
        """Checks a request in one of `ModelFacts.dialects`, and lists its media."""

    async def render(
        self, reading: Reading, media: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids = NO_AIDS
    ) -> Prompt:
        """Applies the template, tokenizes, processes the media and resolves the options.

        It calls `on_processed` for each item that it does not remember. So may a later job of the prompt.
        """

    async def begin(
        self, reading: Reading, first: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids
    ) -> None:
        """Processes the request's `first` items, and gives `aids.early` the prompt so far. May raise anything."""

    async def inspect(
        self, reading: Reading, media: Sequence[LoadedMedia], on_processed: Callable[[], None]
    ) -> Inspected:
        """Renders a request that will not be answered."""

    def identify(self, prompt: Prompt) -> bytes:
        """Describes the prompt's media without its content. May raise anything."""

    def restore(self, identity: bytes, token_ids: Sequence[int], /) -> Any:
        """Turns an identity into `Prompt.media`. May raise anything."""

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        """A new text pipeline for one choice."""


class Running(Protocol):
    """What every engine has."""

    async def reset_cache(self) -> bool:
        """Empties its caches, and stops no job. Returns False if a tier could not be emptied."""

    async def ping(self) -> None:
        """Returns once the engine has answered. A frozen one never does."""

    def load(self) -> EngineLoad: ...

    def health(self) -> Health: ...

    def fail(self) -> None:
        """Makes the engine report itself dead. Any thread may call this."""

    async def close(self) -> None: ...


class Encoder(Running, Protocol):
    """Turns media into embeddings. It has the model's encoder, and neither its language model nor a KV cache."""

    @property
    def facts(self) -> ModelFacts: ...

    async def encode(self, item: LoadedMedia, options: Mapping[str, Any], on_processed: Callable[[], None]) -> Encoded:
        """Processes and encodes one item. `options` has the request's fields that say how to read and process it."""


class Generator(Running, Protocol):
    """Computes prompts, moves their KV, and generates tokens."""

    facts: Facts

    async def prefill(self, job: Job) -> Prefilled:
        """Computes the job's KV and holds it. If it raises or is cancelled, nothing is held."""

    async def precompute(self, job: Job, most_new: int) -> bool:
        """Puts the job's KV in the prefix cache, unless over `most_new` tokens are missing there. Says if it has."""

    def free(self, transfer: Transfer) -> None:
        """Frees a transfer's KV. It is called on the engine that holds the KV."""

    def check(self, transfer: Transfer, tokens: int) -> None:
        """Raises `ValueError` unless the transfer is safe to load as this many tokens."""

    async def submit(self, job: Job, transfer: Transfer | None) -> Stream:
        """Starts generating. The stream takes over the transfer; if this raises, the caller keeps it.

        The stream fails unless the transfer is loaded before it expires.
        """

    def release(self, transfer: Transfer) -> None:
        """Tells a transfer's holder to free it. It is called on the engine that would have loaded the KV."""

    async def load_adapter(self, files: AdapterFiles) -> Adapter:
        """Loads the weights that the files hold now, and keeps any earlier weights of that name too."""

    async def drop_adapter(self, adapter: Adapter) -> bool:
        """Forgets these weights, unless a job is using them. Returns whether it did."""


class Engine(Generator, Protocol):
    """A generator with its renderer, as prefill and decode workers have. vLLM and the scripted engine fit it."""

    @property
    def renderer(self) -> Renderer: ...
