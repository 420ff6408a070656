"""Sets up vLLM's renderer and tokenizing handler as `vllm serve` does. From 0.36 on, the engine's renderer holds the
template settings that both of them took before."""

import argparse
from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.renderers import chat_utils
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.compat.front import cli_args


def online_renderer(llm: AsyncLLM, args: argparse.Namespace) -> Any:
    model, release = llm.model_config, releases.installed()
    mode = {"tokenizer_mode": model.tokenizer_mode} if release.template_kwargs_by_mode else {}
    template = {
        "chat_template": chat_utils.load_chat_template(args.chat_template),
        "chat_template_content_format": args.chat_template_content_format,
        "trust_request_chat_template": args.trust_request_chat_template,
        "default_chat_template_kwargs": cli_args.resolve_default_chat_template_kwargs(args, **mode),
        **{name: getattr(args, name) for name in release.renderer_flags},
    }
    parsers = {
        "enable_auto_tools": args.enable_auto_tool_choice,
        "exclude_tools_when_tool_choice_none": args.exclude_tools_when_tool_choice_none,
        "tool_parser": args.tool_call_parser,
        "tool_strict_level": args.tool_strict_level,
        "reasoning_parser": llm.vllm_config.structured_outputs_config.reasoning_parser,
    }
    trusted = args.trust_request_mm_kwargs
    if release.template_config:
        from vllm.renderers.types import ChatTemplateConfig, MultiModalRequestPolicy

        llm.renderer.set_chat_template_config(ChatTemplateConfig(**template))
        llm.renderer.set_mm_request_policy(MultiModalRequestPolicy(trust_request_mm_kwargs=trusted))
        return OnlineRenderer(model, llm.renderer, request_logger=None, **parsers)
    return OnlineRenderer(
        model, llm.renderer, request_logger=None, trust_request_mm_kwargs=trusted, **template, **parsers
    )


def tokenization(online: Any) -> Any:
    models = OpenAIModelRegistry(online.model_config, [])
    if releases.installed().template_config:
        return ServingTokenization(models, online)
    return ServingTokenization(
        models,
        online,
        chat_template=online.chat_template,
        chat_template_content_format=online.chat_template_content_format,
        default_chat_template_kwargs=online.default_chat_template_kwargs,
        trust_request_chat_template=online.trust_request_chat_template,
    )
