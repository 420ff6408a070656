"""The scripted engine's renderer. Tokens are bytes, and each media item takes eight of its own."""

import codecs
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec.json import encode

from pdserve_engine.errors import invalid
from pdserve_engine.memory import MediaMemory, Processed, Sized
from pdserve_engine.process.tasks import together
from pdserve_engine.protocol import NO_AIDS, Aids
from pdserve_engine.scripted.readers import CONTEXT, READERS, Script
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.token_memory import TokenMemory
from pdserve_engine.types import Encoded, Inspected, LoadedMedia, Plan, Prompt, Reading, Request

EOS, MEDIA_TOKEN = 256, 257
_MOST_LOGPROBS = 20
_IDENTITY_BYTES = 1024


class Identity(bytes):
    """Media that a worker has not rendered itself."""


class _Detokenizer:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def step(self, token_id: int) -> str:
        return self._decoder.decode(bytes([token_id])) if token_id < EOS else ""

    def spell(self, token_ids: Sequence[int], context: Sequence[int]) -> list[str]:
        def after_context(token_id: int) -> str:
            fresh = _Detokenizer()
            return [fresh.step(each) for each in (*context, token_id)][-1]

        return [after_context(token_id) for token_id in token_ids]


class ScriptedRenderer:
    def __init__(self, memory: MediaMemory, pause: Callable[[str], Awaitable[None]]) -> None:
        self.memory = memory
        self.token_memory = TokenMemory()
        self._pause = pause

    async def read(self, request: Request) -> Reading:
        return READERS[request.dialect](request)

    async def encode(self, item: LoadedMedia, on_processed: Callable[[], None]) -> Encoded:
        """Encodes an item. Its file stands for its embeddings."""
        await self._pause("media")
        on_processed()
        return Encoded(item.digest.encode(), {item.digest: bytearray(item.data)})

    async def _process(self, item: LoadedMedia, on_processed: Callable[[], None], aids: Aids) -> None:
        async def process() -> Processed:
            sent = aids.encode and await aids.encode(item, len(item.data))
            made = sent or await self.encode(item, on_processed)
            assert (made.identity, made.embeddings) == (item.digest.encode(), {item.digest: bytearray(item.data)})
            return Processed(Sized(None, _IDENTITY_BYTES), Sized(None, len(item.data)))

        await self.memory.get(item.digest, False, process)

    async def begin(
        self, reading: Reading, first: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids
    ) -> None:
        """A scripted prompt starts with all of its media, so none of it can be computed early."""
        await together([self._process(item, on_processed, aids) for item in first])

    async def inspect(
        self, reading: Reading, media: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids = NO_AIDS
    ) -> Inspected:
        await self._pause("render")
        await together([self._process(item, on_processed, aids) for item in media])
        script: Script = reading.body
        prompt = script.prompt
        token_ids = [MEDIA_TOKEN] * (8 * len(media)) + (prompt if isinstance(prompt, list) else [*prompt.encode()])
        if max(token_ids, default=0) > MEDIA_TOKEN:
            raise invalid("the prompt has a token that is not in the vocabulary", "prompt")
        return Inspected(token_ids, b"" if reading.request.typed else encode(script.reply(token_ids)))

    async def render(
        self, reading: Reading, media: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids = NO_AIDS
    ) -> Prompt:
        inspected = await self.inspect(reading, media, on_processed, aids)
        options, prompt, token_ids = reading.body.options, reading.body.prompt, list(inspected.token_ids)
        if not 0 < len(token_ids) < CONTEXT:
            raise invalid(f"the prompt must be 1 to {CONTEXT - 1} tokens of the vocabulary", "prompt")
        text = prompt if isinstance(prompt, str) else bytes(i % 128 for i in prompt).decode()
        echo, stop = options.get("echo", False), options.get("stop", ())
        if options.get("max_tokens") == 0 and not echo:
            raise invalid("max_tokens must be at least 1", "max_tokens")
        if max(options.get("logprobs", 0), options.get("prompt_logprobs", 0)) > _MOST_LOGPROBS:
            raise invalid(f"at most {_MOST_LOGPROBS} logprobs are allowed", "logprobs")
        plan = Plan(
            n=options.get("n", 1),
            max_tokens=min(max(1, options.get("max_tokens", 32)), CONTEXT - len(token_ids)),
            min_tokens=options.get("min_tokens", 0),
            seed=options.get("seed"),
            stateful="seed" in options,
            logprobs=options.get("logprobs"),
            prompt_logprobs=options.get("prompt_logprobs", options.get("logprobs") if echo else None),
            stop=[stop] if isinstance(stop, str) else stop,
            include_stop=options.get("include_stop_str_in_output", False),
            echo_only=options.get("max_tokens") == 0,
            cache_salt=options.get("cache_salt"),
            sampling={
                "say": text.partition("say: ")[2],
                "ignore_eos": options.get("ignore_eos", False),
                "stop_token_ids": options.get("stop_token_ids", []),
            },
        )
        digests = "".join(item.digest for item in media).encode()
        return Prompt(plan, token_ids, digests or None, text if echo else "", inspected.reply)

    def identify(self, prompt: Prompt) -> bytes:
        return bytes(prompt.media)

    def restore(self, identity: bytes, token_ids: Sequence[int], /) -> Any:
        return Identity(identity)

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        return Pipeline(prompt.plan, _Detokenizer())
