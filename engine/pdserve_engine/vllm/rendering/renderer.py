"""Turns a request into a prompt and a plan, with the code that `vllm serve` uses."""

import argparse
import asyncio
import contextlib
import copy
import functools
import secrets
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Set
from typing import Any

import msgspec
from msgspec.structs import replace
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.entrypoints.serve.utils.fingerprint import build_system_fingerprint
from vllm.renderers.chat_utils import load_chat_template
from vllm.v1.engine.async_llm import AsyncLLM

from pdserve_engine import limits
from pdserve_engine.budget import CLAIMANT, Claimant
from pdserve_engine.errors import invalid
from pdserve_engine.memory import MediaMemory
from pdserve_engine.protocol import NO_AIDS, Aids
from pdserve_engine.requests import bodies
from pdserve_engine.requests.overflow import Overflow
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.token_memory import TokenMemory
from pdserve_engine.types import Inspected, LoadedMedia, Parsing, Plan, Prompt, Reading, Request
from pdserve_engine.vllm import failures, sampling
from pdserve_engine.vllm.compat import mistral, processor, quoting, renderers, tokenizing
from pdserve_engine.vllm.compat.detokenizer import VllmDetokenizer
from pdserve_engine.vllm.media import identity, packing, processing
from pdserve_engine.vllm.media.decoding import RequestMedia, warn_of_missing_packages
from pdserve_engine.vllm.media.fit import Fit, MediaTokens
from pdserve_engine.vllm.media.stored import Stored
from pdserve_engine.vllm.media.turns import Pools, Turns
from pdserve_engine.vllm.media.video.reading import Options
from pdserve_engine.vllm.rendering.dialects import READERS
from pdserve_engine.vllm.rendering.dialects.reader import Reader, Rendered, Serving, paced
from pdserve_engine.vllm.rendering.parsing import ParserInputs, StreamParser, WholeParser
from pdserve_engine.vllm.rendering.pieces import PieceTokenizer
from pdserve_engine.vllm.rendering.templates import preparing


class VllmRenderer:
    def __init__(
        self,
        llm: AsyncLLM,
        args: argparse.Namespace,
        memory: MediaMemory,
        check: Callable[[Prompt], None] | None = None,
        stored: Stored | None = None,
    ) -> None:
        """`check` refuses the prompts that this worker's engine cannot run."""
        self.memory = memory
        self.token_memory = TokenMemory()
        self._check = check
        self._tokenizer = llm.renderer.get_tokenizer()
        quoting.withhold()
        warn_of_missing_packages()
        processor.take_over(llm.renderer, processing.process)
        mistral.take_over(llm.renderer, processing.decode_early)
        tokenizing.hasten(llm.renderer, PieceTokenizer(self._tokenizer, self.token_memory))
        preparing.take_over(llm.renderer, load_chat_template(args.chat_template))
        self._config = llm.vllm_config
        self._model = model = llm.model_config
        self._renderer = llm.renderer
        self.online = renderers.online_renderer(llm, args)
        fingerprint = build_system_fingerprint(self._config, args.fingerprint_mode, args.fingerprint_value)
        serving = Serving(self.online, args, fingerprint)
        self.readers = {name: kind(serving) for name, kind in READERS.items()}
        self._media_tokens = MediaTokens(llm.renderer, model.max_model_len)
        self._pools = Pools(processor.only_thread(llm.renderer))
        self._videos = Options(processor.takes_planes(llm.renderer), lambda way: memory.on_video(way))
        events = self._config.kv_events_config
        self._publishes = bool(events and events.enable_kv_cache_events)
        self._setup = processing.Setup(memory, stored, self.metadata_fields, processor.splits_videos(model))
        self._defaults = model.get_diff_sampling_param()
        self._max_tokens_cap = (
            model.override_generation_config.get("max_new_tokens")
            if model.generation_config in ("auto", "vllm")
            else self._defaults.get("max_tokens")
        )
        self._keeps_state = bool(model.logits_processors or self._config.watermark_config)
        # A parser's request is slow to build with many tools, so a prompt's choices share one, as they do in vLLM.
        self._parser_requests: weakref.WeakKeyDictionary[Parsing, Any] = weakref.WeakKeyDictionary()

    async def read(self, request: Request) -> Reading:
        with failures.typed():
            return await self.readers[request.dialect].read(request)

    @contextlib.asynccontextmanager
    async def _processing(
        self,
        reading: Reading,
        items: Sequence[LoadedMedia],
        on_processed: Callable[[], None],
        answered: bool,
        aids: Aids = NO_AIDS,
    ) -> AsyncIterator[processing.Processing]:
        reader = self.readers[reading.request.dialect]
        await paced(reading.request.fields, lambda: bodies.name_media(reader.messages(reading.body), items))
        uuids = [item.uuid for item in reading.media] if self._publishes else None
        # An item's tokens can be told from its headers only under the worker's own processor settings.
        fits = answered and items and not getattr(reading.body, "mm_processor_kwargs", None)
        whole = not answered and reader.shows_tensors
        context = self._model.max_model_len if answered or whole else None
        async with contextlib.AsyncExitStack() as stack:
            turns = Turns(self._pools, self.memory, CLAIMANT.get() or Claimant("", stack))
            files = RequestMedia(items, turns, self._videos, Fit(self._media_tokens) if fits else None)
            media = processing.Processing(self._setup, files, on_processed, aids, whole, uuids, context)
            # Otherwise the task would hold the tensors for as long as it runs.
            stack.callback(processing.CURRENT.reset, processing.CURRENT.set(media))
            yield media

    async def inspect(
        self, reading: Reading, items: Sequence[LoadedMedia], on_processed: Callable[[], None]
    ) -> Inspected:
        reader = self.readers[reading.request.dialect]
        with failures.typed():
            async with self._processing(reading, items, on_processed, answered=False):
                return await reader.inspect(reading)

    async def begin(
        self, reading: Reading, first: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids
    ) -> None:
        later = [LoadedMedia(item.modality, b"", f"awaited {n}") for n, item in enumerate(reading.media[len(first) :])]
        with contextlib.suppress(processing.Begun):
            await self._render(reading, [*first, *later], on_processed, aids)

    async def process(self, reading: Reading, item: LoadedMedia, on_processed: Callable[[], None]) -> tuple[Any, Any]:
        """Processes an encoder's request, which has one file. Returns the engine's input and the file's identities."""
        with failures.typed():
            async with self._processing(reading, [item], on_processed, answered=True) as media:
                engine_input = (await self.readers[reading.request.dialect].render(reading)).engine_input
        if not media.items:
            raise packing.Unpackable
        (found,) = media.items.found.values()
        return engine_input, found.identity.value

    async def render(
        self, reading: Reading, items: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids = NO_AIDS
    ) -> Prompt:
        with failures.typed():
            prompt = await self._render(reading, items, on_processed, aids)
        if self._check:
            self._check(prompt)
        return prompt

    async def _render(
        self, reading: Reading, items: Sequence[LoadedMedia], on_processed: Callable[[], None], aids: Aids
    ) -> Prompt:
        body, reader = reading.body, self.readers[reading.request.dialect]
        async with self._processing(reading, items, on_processed, True, aids) as media:
            rendered = await reader.render(reading)
        engine_input, processed = rendered.engine_input, None
        token_ids = engine_input["prompt_token_ids"]
        params = body.to_sampling_params(self._max_tokens(rendered, len(token_ids)), self._defaults)
        if (alternatives := params.prompt_logprobs) is not None:
            entries = len(token_ids) * (1 + (self._model.get_vocab_size() if alternatives < 0 else alternatives))
            limits.at_most(entries, limits.PROMPT_LOGPROBS, "the number of the prompt's logprobs", "prompt_logprobs")
        plan = await self._plan(params)
        plan = replace(
            plan,
            logprobs=None if rendered.hide_logprobs else plan.logprobs,
            echo_only=rendered.echo_only,
            cache_salt=body.cache_salt,
            session_id=body.session_id,
            parsing=await paced(reading.request.fields, lambda: self._parsing(reader, reading, token_ids)),
        )
        if engine_input["type"] == "multimodal":
            processed = media.for_engine(engine_input)
        reply = b"" if reading.request.typed else msgspec.json.encode(reader.reply(reading, rendered, params))
        return Prompt(plan, token_ids, processed, rendered.echo, reply)

    def _parsing(self, reader: Reader, reading: Reading, token_ids: list[int]) -> Parsing | None:
        body = reading.body
        if not self.online.parser or (inputs := reader.parser_inputs(body)) is None:
            return None
        template_kwargs = self.online.effective_chat_template_kwargs(body)
        parser = self._parser(body.tools, template_kwargs, self.online.parser)
        return Parsing(
            dialect=reading.request.dialect,
            request=inputs,
            template_kwargs=template_kwargs,
            call_id_seed=secrets.token_hex(8),
            reasons=parser.reasoning_parser is not None,
            reasoning_ended=reader.reasoning_ended(body, parser, token_ids),
        )

    def _parser(self, tools: Any, template_kwargs: Mapping[str, Any], kind: Any) -> Any:
        return kind(self._tokenizer, tools, chat_template_kwargs=template_kwargs, model_config=self._model)

    def _max_tokens(self, rendered: Rendered, length: int) -> int:
        context = self._model.max_model_len
        if not length:
            raise invalid("the prompt is empty", "prompt")
        if length >= context:
            raise Overflow(length, context).refusal()
        return int(get_max_tokens(context, rendered.max_tokens, length, self._defaults, self._max_tokens_cap))

    async def _plan(self, params: Any) -> Plan:
        plan = sampling.make_plan(params, self._keeps_state)
        if params.structured_outputs or params.bad_words:
            await asyncio.to_thread(self._verify, copy.deepcopy(params))
        else:
            self._verify(params)
        return plan

    def _verify(self, params: Any) -> None:
        """Finds the mistakes that decode would find only after a prefill. It changes the constraint in `params`."""
        config = self._config
        params.verify(self._model, config.speculative_config, config.structured_outputs_config, self._tokenizer)
        params.update_from_tokenizer(self._tokenizer)
        tokens = sum(map(len, params.bad_words_token_ids or ()))
        limits.at_most(tokens, limits.BAD_WORD_TOKENS, "the number of tokens in bad_words", "bad_words")

    def metadata_fields(self, modality: str) -> Set[str]:
        fields: Set[str] = self._renderer.get_mm_processor().info.data_parser.placeholder_metadata_fields(modality)
        return fields

    def identify(self, prompt: Prompt) -> bytes:
        return identity.build(prompt.media, prompt.token_ids, self.metadata_fields)

    def restore(self, data: bytes, token_ids: Sequence[int], /) -> Any:
        return identity.restore(data, token_ids, self._model.uses_mrope)

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        plan, parser = prompt.plan, None
        if parsing := plan.parsing:
            request = self._parser_requests.get(parsing) or self._parser_request(plan, parsing)
            build = functools.partial(self._parser, request.tools, parsing.template_kwargs)
            inputs = ParserInputs(self.online.parser, build, request, prompt.token_ids)
            parser = (WholeParser if plan.whole else StreamParser)(inputs, f"{parsing.call_id_seed} {index}")
        return Pipeline(plan, VllmDetokenizer(self._tokenizer, prompt), parser)

    def _parser_request(self, plan: Plan, parsing: Parsing) -> Any:
        request = self._parser_requests[parsing] = self.readers[parsing.dialect].parser_request(parsing.request)
        request.structured_outputs = sampling.constraint(plan)
        if not request.tools:  # A Messages request leaves it unset, and parsers would then look for calls.
            request.tool_choice = "none"
        return request
