"""What a real worker publishes for a tenant's picture, against what llm-d's tokenizer works out from the request."""

import json

import msgspec
import zmq
from vllm.distributed.kv_events import BlockStored, KVEventBatch

from pdserve.transport import net
from scripts import models
from scripts.processes import SMALL_ENGINE, Fleet
from scripts.samples import part, picture, user
from tests.support import http

SCALE_OUT = "--enable-scale-out"


def test_events_match_what_plain_vllm_renders_with_api_keys_on(tmp_path):
    model, port = models.qwen3_vl(), net.free_port()
    events = json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}"})
    body = {"messages": user("What is this?" + " And then?" * 80, part("image", picture(1, 448, 352))), "max_tokens": 2}
    with Fleet(tmp_path) as fleet, zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.setsockopt(zmq.RCVTIMEO, 20_000)
        socket.subscribe(b"")
        socket.bind(f"tcp://127.0.0.1:{port}")
        single = fleet.single_server(model, *SMALL_ENGINE, SCALE_OUT)
        prefill = fleet.worker("prefill", model, *SMALL_ENGINE, f"--kv-events-config={events}")
        decode = fleet.worker("decode", model, *SMALL_ENGINE)
        router = fleet.router([prefill], [decode], "--api-key=secret")
        for process in (single, prefill, decode, router):
            process.wait_ready()
        while socket.poll(1000):  # A bound socket sends its subscription only while it is being used.
            socket.recv_multipart()
        rendered = http.CLIENT.post(single.url + "/v1/chat/completions/render", json=body).json()
        reply = http.CLIENT.post(router.url + "/v1/chat/completions", json=body, headers={"x-api-key": "secret"})
        assert reply.status_code == 200 and not router.metric("pdserve_resumes_total")
        stored = []
        while not stored:
            batch = msgspec.msgpack.decode(socket.recv_multipart()[-1], type=KVEventBatch)
            stored = [event for event in batch.events if isinstance(event, BlockStored)]

    (event,), (name,) = stored, rendered["features"]["mm_hashes"]["image"]
    assert event.token_ids == rendered["token_ids"][: len(event.token_ids)]
    assert {key[0] for keys in event.extra_keys for key in keys or ()} == {name}
