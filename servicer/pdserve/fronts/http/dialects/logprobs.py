"""Logprobs in OpenAI's two formats, and in vLLM's for the prompt."""

from collections.abc import Iterable
from typing import Any

from pdserve_proto.v1 import inference_pb2 as pb

_FLOOR = -9999.0  # JSON has no minus infinity, and no NaN.


def _value(entry: pb.Logprob) -> float:
    return entry.logprob if entry.HasField("logprob") and entry.logprob > _FLOOR else _FLOOR


def _chosen_first(position: pb.TokenLogprobs) -> list[pb.Logprob]:
    """A position's logprobs in the order of `vllm serve`: the chosen token, and then the others."""
    chosen = position.chosen
    return [chosen, *(entry for entry in position.top if entry.token_id != chosen.token_id)]


def _name(entry: pb.Logprob, as_ids: bool) -> str:
    return f"token_id:{entry.token_id}" if as_ids else entry.text


def _spelled(entry: pb.Logprob, as_ids: bool) -> dict[str, Any]:
    name = _name(entry, as_ids)
    return {"token": name, "logprob": _value(entry), "bytes": list(name.encode())}


def for_chat(positions: Iterable[pb.TokenLogprobs], as_ids: bool) -> list[dict[str, Any]]:
    return [
        {
            **_spelled(at.chosen, False),
            "token": _name(at.chosen, as_ids),
            "top_logprobs": [_spelled(entry, as_ids) for entry in _chosen_first(at)[: len(at.top)]],
        }
        for at in positions
    ]


def _by_name(position: pb.TokenLogprobs, as_ids: bool) -> dict[str, float]:
    """Tokens that are each part of a character all read as "". The likeliest stands for them."""
    best: dict[str, float] = {}
    for entry in _chosen_first(position):
        name = _name(entry, as_ids)
        best[name] = max(_value(entry), best.get(name, _FLOOR))
    return best


def for_completion(positions: Iterable[pb.TokenLogprobs], offset: int, as_ids: bool) -> tuple[dict[str, Any], int]:
    """The positions as a completion's columns, and the text offset after the last of them."""
    columns: dict[str, list[Any]] = {"text_offset": [], "token_logprobs": [], "tokens": [], "top_logprobs": []}
    for at in positions:
        known = at.chosen.HasField("logprob")
        columns["text_offset"].append(offset)
        columns["tokens"].append(name := _name(at.chosen, as_ids))
        columns["token_logprobs"].append(_value(at.chosen) if known else None)
        columns["top_logprobs"].append(_by_name(at, as_ids) if known else None)
        offset += len(name)
    return columns, offset


def for_prompt(positions: Iterable[pb.TokenLogprobs]) -> list[dict[str, Any] | None]:
    return [
        {
            str(entry.token_id): {"logprob": _value(entry), "rank": entry.rank, "decoded_token": entry.text}
            for entry in _chosen_first(at)
        }
        if at.chosen.HasField("logprob")
        else None
        for at in positions
    ]
