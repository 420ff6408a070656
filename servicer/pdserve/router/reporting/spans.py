"""A request's span, in OpenTelemetry's conventions for generative AI."""

from collections.abc import Sequence

from pdserve.router.reporting.access_log import PromptRecord
from pdserve.telemetry.tracing import Span
from pdserve_proto.v1 import inference_pb2 as pb


def describe_operation(span: Span, operation: str, request_id: str) -> None:
    span.set_attributes(
        {"gen_ai.operation.name": operation, "gen_ai.provider.name": "pdserve", "gen_ai.response.id": request_id}
    )


def describe_request(span: Span, request: pb.GenerateRequest, streamed: bool) -> None:
    span.set_attributes({"gen_ai.request.model": request.model, "gen_ai.request.stream": streamed})
    if request.sampling.n > 1:
        span.set_attribute("gen_ai.request.choice.count", request.sampling.n)
    for name in ("max_tokens", "temperature", "top_p", "seed"):
        if request.sampling.HasField(name):
            span.set_attribute(f"gen_ai.request.{name}", getattr(request.sampling, name))


def describe_answers(span: Span, answers: Sequence[PromptRecord], usage: pb.Usage) -> None:
    reasons = [pb.FinishReason.Name(reason) for answer in answers for reason in answer.finish_reasons]
    span.set_attributes(
        {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
        }
    )
    if reasons:
        span.set_attribute("gen_ai.response.model", answers[0].model)
        span.set_attribute(
            "gen_ai.response.finish_reasons", [r.removeprefix("FINISH_REASON_").lower() for r in reasons]
        )
