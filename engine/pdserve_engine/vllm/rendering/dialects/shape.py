"""What chat and completions both tell the router about their reply."""

from typing import Any

from vllm.entrypoints.serve.utils.api_utils import should_include_usage

from pdserve_engine.requests.outlines import ReplyShape
from pdserve_engine.vllm.rendering.dialects.reader import Serving


def reply_shape(serving: Serving, body: Any, **own: Any) -> ReplyShape:
    args, as_ids = serving.args, body.return_tokens_as_token_ids
    final_usage, running_usage = should_include_usage(body.stream_options, args.enable_force_include_usage)
    return ReplyShape(
        tokens_as_ids=args.return_tokens_as_token_ids if as_ids is None else as_ids,
        prompt_token_ids=bool(body.return_token_ids),
        final_usage=bool(final_usage),
        running_usage=bool(running_usage),
        prompt_details=args.enable_prompt_tokens_details,
        fingerprint=serving.fingerprint,
        **own,
    )
