"""A caller with its own router: `Reserve`, `Prefill`, then `Decode` or `Release`.

python examples/own_router.py PREFILL_HOST:PORT DECODE_HOST:PORT "What is this?" [PICTURE]
"""

import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import grpc

from pdserve.client import chat
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

TOKENS_PER_PICTURE = 1024


def generate(prefill: grpc.Channel, decode: grpc.Channel, request: pb.GenerateRequest) -> Iterator[pb.ChoiceDelta]:
    # Waiting for room first is optional, but without it a hand-off can expire on a busy decode worker.
    parts = [part for message in request.chat.messages for part in message.parts]
    guess = sum(len(part.text) or TOKENS_PER_PICTURE for part in parts) + len(request.text) + len(request.token_ids.ids)
    wanted = wb.ReserveRequest(
        reservation_id=uuid.uuid4().hex, choices=request.sampling.n, tokens=guess, priority=request.priority
    )
    reserving = stubs.DecodeServiceStub(decode).Reserve(wanted)
    try:
        next(reserving)
        yield from both_legs(prefill, decode, request, wanted.reservation_id)
    finally:
        reserving.cancel()


def both_legs(
    prefill: grpc.Channel, decode: grpc.Channel, request: pb.GenerateRequest, reservation_id: str
) -> Iterator[pb.ChoiceDelta]:
    # A hand-off names the one decode worker that may use it, so that worker is chosen first.
    decode_id = stubs.WorkerServiceStub(decode).GetInfo(wb.GetInfoRequest()).worker_id
    prefilled = stubs.PrefillServiceStub(prefill).Prefill(
        wb.PrefillRequest(request=request, decode_worker_id=decode_id)
    )
    continuation, decoder = prefilled.continuation, stubs.DecodeServiceStub(decode)
    try:
        yield from prefilled.deltas
        if continuation.choices:
            # Decode gets the media only if prefill could not describe it.
            media = request if prefilled.media_needed else None
            call = wb.DecodeRequest(continuation=continuation, request=media, reservation_id=reservation_id)
            for event in decoder.Decode(call):
                if event.HasField("delta"):
                    yield event.delta
    except BaseException:
        # Prefill holds the KV until decode reads it or is told that it never will.
        decoder.Release(wb.ReleaseRequest(handoffs=[choice.handoff for choice in continuation.choices]))
        raise


def main(prefill_address: str, decode_address: str, question: str, *pictures: str) -> None:
    request = chat(question, images=map(Path, pictures), max_tokens=32, temperature=0)
    with grpc.insecure_channel(prefill_address) as prefill, grpc.insecure_channel(decode_address) as decode:
        for delta in generate(prefill, decode, request):
            print(delta.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
