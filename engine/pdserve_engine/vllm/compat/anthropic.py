"""vLLM's conversion of a Messages request to a chat request, without the server that it is a part of."""

from typing import Any

from vllm.entrypoints.anthropic import serving

from pdserve_engine.vllm.compat import releases


class _FirstResolver:
    """Finds the effort for disabled thinking on 0.32, where only vLLM's server can. A bare server is enough."""

    def __init__(self, online: Any, effort: str) -> None:
        self._server = server = object.__new__(serving.AnthropicServingMessages)
        server.online_renderer, server.model_config = online, online.model_config
        server._disabled_thinking_effort = None if effort == "auto" else effort

    async def resolve_for(self, body: Any) -> Any:
        is_off = body.thinking is not None and body.thinking.type == "disabled"
        return await self._server._get_disabled_thinking_effort() if is_off else "none"


class Converter:
    """Converts Messages requests. vLLM tries out the chat template to place system messages and turn thinking off."""

    def __init__(self, online: Any, disabled_effort: str) -> None:
        self._merges_system = serving.AnthropicServingMessages._should_merge_inline_system(online)
        resolver = serving.DisabledThinkingEffortResolver if releases.installed().effort_resolver else _FirstResolver
        self._resolver = resolver(online, disabled_effort)

    async def disabled_effort(self, body: Any) -> Any:
        """The reasoning effort that stands for thinking that is turned off."""
        return await self._resolver.resolve_for(body)

    def convert(self, body: Any, disabled_effort: str) -> Any:
        return serving.AnthropicServingMessages.to_chat_completion_request(
            body, merge_inline_system=self._merges_system, disabled_thinking_effort=disabled_effort
        )
