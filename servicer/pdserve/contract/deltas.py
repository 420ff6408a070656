"""Joins a choice's deltas."""

from collections.abc import Iterable

from pdserve_proto.v1 import inference_pb2 as pb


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
