"""Turns a request into a prompt and a plan, with the code that `vllm serve` uses."""

import argparse
import asyncio
import copy
import logging
import secrets
from collections.abc import Mapping, Sequence, Set
from typing import Any

from msgspec.structs import replace
from vllm.entrypoints.launchers.cli_args import resolve_default_chat_template_kwargs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_engine.text import Pipeline
from pdserve_engine.types import LoadedMedia, Plan, Prompt, Request
from pdserve_engine.vllm import media, sampling
from pdserve_engine.vllm.identity import EngineMedia
from pdserve_engine.vllm.text import VllmDetokenizer, VllmParser, parser_inputs

# vLLM logs a template's complaint, which may quote the request. The caller gets it as the error's message.
logging.getLogger("vllm.renderers.hf").addFilter(lambda record: "rejected the request" not in str(record.msg))


class Renderer:
    def __init__(self, llm: AsyncLLM, args: argparse.Namespace) -> None:
        self._config = llm.vllm_config
        self._model = model = llm.model_config
        self._renderer = llm.renderer
        self._tokenizer = llm.renderer.get_tokenizer()
        self.online = OnlineRenderer(
            model,
            llm.renderer,
            request_logger=None,
            chat_template=load_chat_template(args.chat_template),
            chat_template_content_format=args.chat_template_content_format,
            enable_auto_tools=args.enable_auto_tool_choice,
            exclude_tools_when_tool_choice_none=args.exclude_tools_when_tool_choice_none,
            tool_parser=args.tool_call_parser,
            tool_strict_level=args.tool_strict_level,
            reasoning_parser=self._config.structured_outputs_config.reasoning_parser,
            default_chat_template_kwargs=resolve_default_chat_template_kwargs(args),
        )
        self._defaults = model.get_diff_sampling_param()
        self._max_tokens_cap = (
            model.override_generation_config.get("max_new_tokens")
            if model.generation_config in ("auto", "vllm")
            else self._defaults.get("max_tokens")
        )
        self._keeps_state = bool(model.logits_processors or self._config.watermark_config)

    async def render(self, request: Request, items: Sequence[LoadedMedia]) -> Prompt:
        if request.chat is None:
            return await self._completion(request)
        return await self._chat(request.chat, dict(request.options), items)

    async def _completion(self, request: Request) -> Prompt:
        body = CompletionRequest.model_validate({**request.options, "prompt": request.prompt})
        body.max_tokens = request.options.get("max_tokens")
        (rendered,) = _unwrap(await self.online.render_completion(body))
        token_ids = rendered["prompt_token_ids"]
        plan = await self._plan(body, body.max_tokens, token_ids, {})
        plan = replace(plan, echo_only=bool(body.echo and body.max_tokens == 0))
        return Prompt(plan, token_ids, echo=rendered.get("prompt", "") if body.echo else "")

    async def _chat(self, chat: Mapping[str, Any], options: dict[str, Any], items: Sequence[LoadedMedia]) -> Prompt:
        media.CURRENT.set(current := media.RequestMedia(items))
        echo = options.pop("echo", False)
        if "logprobs" in options:
            options |= {"logprobs": True, "top_logprobs": options["logprobs"]}
        options["max_completion_tokens"] = options.pop("max_tokens", None)
        messages = [_message(message, current) for message in chat["messages"]]
        body = ChatCompletionRequest.model_validate({**chat, **options, "messages": messages})
        # From the cache that the engine shares, an item comes back without its grids.
        conversation, (rendered,) = _unwrap(await self.online.render_chat(body, skip_mm_cache=True))
        token_ids = rendered["prompt_token_ids"]
        extras = self._parser_extras(chat, body, token_ids) if self.online.parser else {}
        plan = await self._plan(body, body.max_completion_tokens, token_ids, extras)
        if extras and not body.include_reasoning:
            plan = replace(plan, logprobs=None)  # They would spell out the reasoning.
        processed = None
        if rendered["type"] == "multimodal":
            processed = EngineMedia(rendered["mm_kwargs"], rendered["mm_hashes"], rendered["mm_placeholders"])
        return Prompt(plan, token_ids, processed, _continued_text(body, conversation) if echo else "")

    def _parser_extras(self, chat: Mapping[str, Any], body: Any, token_ids: list[int]) -> dict[str, Any]:
        template_kwargs = self.online.effective_chat_template_kwargs(body)
        parser = self._parser(body.tools, template_kwargs)
        generate = {"reasoning_ended": body.resolve_reasoning_ended(parser, token_ids)}
        if parser.reasoning_parser is not None:
            generate["reasoning_parser_kwargs"] = {"chat_template_kwargs": template_kwargs}
        return {
            "generate": generate,
            "parser": parser_inputs(chat, body),
            "template_kwargs": template_kwargs,
            "call_id_seed": secrets.token_hex(8),
        }

    def _parser(self, tools: Any, template_kwargs: Mapping[str, Any]) -> Any:
        return self.online.parser(
            self._tokenizer, tools, chat_template_kwargs=template_kwargs, model_config=self._model
        )

    async def _plan(self, body: Any, asked: int | None, token_ids: list[int], extras: dict[str, Any]) -> Plan:
        context = self._model.max_model_len
        if len(token_ids) >= context:
            raise invalid(
                f"the prompt has {len(token_ids)} tokens, which leaves no room for an answer in this model's "
                f"maximum context length of {context}"
            )
        max_tokens = get_max_tokens(context, asked, len(token_ids), self._defaults, self._max_tokens_cap)
        params = body.to_sampling_params(max_tokens, self._defaults)
        plan = sampling.make_plan(params, self._keeps_state, extras)
        if params.structured_outputs or params.bad_words:
            await asyncio.to_thread(self._verify, copy.deepcopy(params))
        else:
            self._verify(params)
        return replace(plan, cache_salt=body.cache_salt)

    def _verify(self, params: Any) -> None:
        """Finds the mistakes that decode would find only after a prefill. It rewrites a constraint."""
        config = self._config
        params.verify(self._model, config.speculative_config, config.structured_outputs_config, self._tokenizer)
        params.update_from_tokenizer(self._tokenizer)
        tokens = sum(map(len, params.bad_words_token_ids or ()))
        limits.at_most(tokens, limits.BAD_WORD_TOKENS, "the number of tokens in bad_words", "bad_words")

    def metadata_fields(self, modality: str) -> Set[str]:
        fields: Set[str] = self._renderer.get_mm_processor().info.data_parser.placeholder_metadata_fields(modality)
        return fields

    def pipeline(self, prompt: Prompt, index: int) -> Pipeline:
        plan = prompt.plan
        parser = VllmParser(prompt, index, self._parser) if "parser" in plan.engine else None
        return Pipeline(plan, VllmDetokenizer(self._tokenizer, prompt), parser)


def _unwrap(result: Any) -> Any:
    if error := getattr(result, "error", None):
        raise invalid(error.message, error.param or "")
    return result


def _message(message: Mapping[str, Any], current: media.RequestMedia) -> dict[str, Any]:
    content = message["content"]
    if isinstance(content, list):
        content = [current.part(part["media"]) if "media" in part else part for part in content]
    return {**message, "content": content}


def _continued_text(body: Any, conversation: Sequence[Any]) -> str:
    """What `echo` means in chat: the last message, if the answer has its role."""
    last = conversation[-1] if conversation else None
    if not isinstance(last, dict) or (body.add_generation_prompt and last["role"] != "assistant"):
        return ""
    content = last.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
