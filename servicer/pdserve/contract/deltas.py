"""Joins a choice's deltas, and packs a step's deltas into columns."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from msgspec import Struct

from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb


class TextDelta(Struct, gc=False):
    """A delta with only tokens, text and reasoning, as most are. It reads like a `ChoiceDelta`, and costs far less."""

    index: int
    token_ids: list[int]
    text: str
    reasoning: str
    tool_calls: ClassVar[Sequence[pb.ToolCall]] = ()
    logprobs: ClassVar[Sequence[pb.TokenLogprobs]] = ()
    finish_reason: ClassVar[pb.FinishReason] = pb.FINISH_REASON_UNSPECIFIED


AnyDelta = pb.ChoiceDelta | TextDelta


def as_proto(delta: AnyDelta) -> pb.ChoiceDelta:
    if not isinstance(delta, TextDelta):
        return delta
    return pb.ChoiceDelta(index=delta.index, token_ids=delta.token_ids, text=delta.text, reasoning=delta.reasoning)


def write_columns(columns: wb.DeltaColumns, call_ids: Sequence[int], rows: Sequence[TextDelta]) -> None:
    columns.call_ids.extend(call_ids)
    columns.indexes.extend([row.index for row in rows])
    columns.token_counts.extend([len(row.token_ids) for row in rows])
    columns.token_ids.extend([token_id for row in rows for token_id in row.token_ids])
    columns.texts.extend([row.text for row in rows])
    if any(reasonings := [row.reasoning for row in rows]):
        columns.reasonings.extend(reasonings)


def read_columns(columns: wb.DeltaColumns) -> Iterator[tuple[int, TextDelta]]:
    """Each delta with its call's id. The columns are sliced first, since iterating over a repeated field is slow."""
    token_ids, ends = columns.token_ids[:], itertools.accumulate(columns.token_counts[:], initial=0)
    tokens = [token_ids[start:end] for start, end in itertools.pairwise(ends)]
    rows = map(TextDelta, columns.indexes[:], tokens, columns.texts[:], columns.reasonings[:] or itertools.repeat(""))
    return zip(columns.call_ids[:], rows, strict=True)


def join(deltas: Iterable[pb.ChoiceDelta]) -> pb.ChoiceDelta:
    """One delta with the content of all of these, in their order."""
    joined = pb.ChoiceDelta()
    text, reasoning = [], []
    for delta in deltas:
        text.append(delta.text)
        reasoning.append(delta.reasoning)
        joined.MergeFrom(delta)  # This appends to lists, and overwrites the other fields.
    joined.text, joined.reasoning = "".join(text), "".join(reasoning)
    pieces: dict[int, list[pb.ToolCall]] = {}
    for piece in joined.tool_calls:
        pieces.setdefault(piece.index, []).append(piece)
    calls = [
        pb.ToolCall(
            index=index,
            id=next((piece.id for piece in call if piece.id), ""),
            name=next((piece.name for piece in call if piece.name), ""),
            arguments="".join(piece.arguments for piece in call),
        )
        for index, call in pieces.items()
    ]
    del joined.tool_calls[:]
    joined.tool_calls.extend(calls)
    return joined


def join_in_order(deltas: Iterable[pb.ChoiceDelta]) -> list[pb.ChoiceDelta]:
    """Joins deltas for a stream. A delta is read as reasoning, then text, then calls, so a new one begins wherever
    the answer goes back in that order."""
    runs: list[list[pb.ChoiceDelta]] = []
    reached = 0
    for delta in deltas:
        kinds = [rank for rank, part in enumerate((delta.reasoning, delta.text, delta.tool_calls)) if part] or [reached]
        if not runs or kinds[0] < reached:
            runs.append([])
        runs[-1].append(delta)
        reached = kinds[-1]
    return [run[0] if len(run) == 1 else join(run) for run in runs]
