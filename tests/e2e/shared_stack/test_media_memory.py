"""The memory of media, on real engines."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from pdserve.client import Client, Conversation
from scripts.processes import sum_of_samples
from scripts.samples import encoded, part, pattern, picture, user, video
from tests.support import http
from tests.support.engines.real import GREEDY, MEMORY_BYTES, peak_growth, salt

PROCESSED = "pdserve_media_processed_total"
PIXELS = "pdserve_media_pixels"
SEEDS = itertools.count(100_000)


def new_picture(width=448, height=352):
    return picture(next(SEEDS), width, height)


def misses(worker):
    return worker.metric("vllm:request_success_total", finished_reason="error")


def flood(stack, path, bodies):
    for body in bodies:
        response = http.CLIENT.post(stack.router.url + path, json=body)
        assert response.status_code == 200, response.text


def large_pictures(count):
    """Of 1,024 tokens each. The tensors of six are more than a worker keeps."""
    return [{"messages": user("Hi", part("image", new_picture(1024, 1024)))} for _ in range(count)]


def evict_kv_and_encoder_outputs(stack, messages):
    """Each of those caches holds 16,384 tokens. Tokenizing the messages keeps their tensors in use."""
    for body in large_pictures(17):
        flood(stack, "/v1/chat/completions", [{**body, "max_tokens": 1}])
        flood(stack, "/tokenize", [{"messages": messages}])


def evict_tensors(stack, _):
    flood(stack, "/tokenize", large_pictures(8))


def evict_everything(stack, _):
    evict_kv_and_encoder_outputs(stack, user("Hi"))


def restart_prefill(stack, _):
    stack.prefill.signal(signal.SIGKILL)
    stack.prefill.restart()
    stack.prefill.wait_ready()
    http.ask(stack.router, {"prompt": "Hi", "max_tokens": 2})


def six_turns(stack, between):
    """Holds a conversation that equals one server's. Returns how many items each turn processed."""
    first = new_picture()
    turns = [
        {"images": [first]},
        {},
        {"videos": [video(next(SEEDS), 8, 256, 192)]},
        {"images": [new_picture(), new_picture(352, 448)]},
        {"images": [first]},
        {},
    ]
    messages, processed = [], []
    with Client(stack.router.address) as client:
        conversation = Conversation(client, cache_salt=salt(), temperature=0, max_tokens=8, ignore_eos=True)
        for number, media in enumerate(turns):
            if number == 4:
                between(stack, messages)
            # It is long enough to close the block that the media ends in.
            question = f"Question {number}." + " And then?" * 50
            answer = conversation.ask(question, **media)
            messages += user(question, *(part(kind[:-1], data) for kind, items in media.items() for data in items))
            stack.check({"messages": messages, **GREEDY, "max_tokens": 8}, answer.choices[0].token_ids)
            messages.append({"role": "assistant", "content": answer.text})
            prefill, decode = answer.summary.legs
            assert not decode.media_processed
            processed.append(prefill.media_processed)
    return processed


@pytest.mark.parametrize(
    ("between", "again", "missed"),
    [
        (lambda *_: None, 0, False),
        (evict_tensors, 0, False),
        (evict_kv_and_encoder_outputs, 0, True),
        (evict_everything, 4, True),
    ],
    ids=["roomy", "tensors", "engine", "everything"],
)
def test_a_conversation_processes_each_item_once_unless_every_cache_has_lost_it(stack, between, again, missed):
    before = misses(stack.prefill)
    assert six_turns(stack, between) == [1, 0, 1, 2, again, 0]
    assert (misses(stack.prefill) > before) == missed
    assert not [line for line in stack.prefill.child.tail() if "media memory could not" in line]


@pytest.mark.slow
def test_a_conversation_goes_on_after_prefill_is_restarted(stack):
    assert six_turns(stack, restart_prefill) == [1, 0, 1, 2, 4, 0]


def test_requests_that_bring_one_new_item_at_once_process_it_once(stack):
    clip, before = part("video", video(next(SEEDS), 16, 256, 192)), stack.prefill.metric(PROCESSED)
    bodies = [{"messages": user(f"Question {n}", clip, clip), **GREEDY, "max_tokens": 4} for n in range(6)]
    with ThreadPoolExecutor(len(bodies)) as threads:
        list(threads.map(stack.same_tokens, bodies))
    assert stack.prefill.metric(PROCESSED) == before + 1


def test_old_media_after_new_media_pays_only_for_the_new(stack):
    old, before = part("image", new_picture()), stack.prefill.metric(PROCESSED)
    stack.same_tokens({"messages": user("What is this?", old), **GREEDY})
    stack.same_reply({"messages": user("And these?", part("image", new_picture()), old), **GREEDY, "n": 1})
    stack.same_reply({"messages": user("Again?", old), **GREEDY, "n": 3, "temperature": 1, "seed": 1})
    assert stack.prefill.metric(PROCESSED) == before + 2


def test_other_processor_options_make_another_item(stack):
    body, before = {"messages": user("Hi", part("image", new_picture())), **GREEDY}, stack.prefill.metric(PROCESSED)
    small = {"mm_processor_kwargs": {"max_pixels": 128 * 128, "min_pixels": 64 * 64}}
    lengths = [stack.same_reply({**body, **options})["usage"]["prompt_tokens"] for options in ({}, small, {}, small)]
    assert lengths[0] == lengths[2] > lengths[1] == lengths[3]
    assert stack.prefill.metric(PROCESSED) == before + 2


def test_a_decode_worker_that_does_both_legs_remembers_too(stack):
    image, before = {**part("image", new_picture()), "uuid": "a"}, stack.decode.metric(PROCESSED)
    named, common = {**image, "image_url": None}, {**GREEDY, "cache_salt": salt()}
    with stack.other_router([], [stack.decode], "--decode-fallback") as router:
        for sent, question in ((image, "One"), (named, "Two"), (named, "Three")):
            (choice,) = http.ask(router, {"messages": user(question, sent), **common})["choices"]
            stack.check({"messages": user(question, {**image, "uuid": None}), **GREEDY}, choice["token_ids"])
    assert stack.decode.metric(PROCESSED) == before + 1


def test_two_keys_that_use_one_id_get_their_own_answers(stack):
    images = {key: part("image", new_picture()) for key in ("one", "two")}
    named = {"messages": user("Hi", {"type": "image_url", "uuid": "id"}), **GREEDY}
    with stack.other_router([stack.prefill], [stack.decode], "--api-key", "one", "two", "three") as router:
        for key, image in images.items():
            http.ask(router, {**named, "messages": user("Hi", {**image, "uuid": "id"})}, headers={"x-api-key": key})
        answers = [http.ask(router, named, headers={"x-api-key": key})["choices"][0]["token_ids"] for key in images]
        assert http.post(router, named, headers={"x-api-key": "three"}).json()["error"]["media_ids"] == ["id"]
    assert answers[0] != answers[1]
    for image, answer in zip(images.values(), answers, strict=True):
        stack.check({"messages": user("Hi", image), **GREEDY}, answer)


def test_photos_of_48_megapixels_are_decoded_two_at_a_time(stack):
    photos = [part("image", encoded(pattern(next(SEEDS), 8000, 6000), "JPEG")) for _ in range(4)]
    options = {"mm_processor_kwargs": {"max_pixels": 256 * 256}, "max_tokens": 1}
    seen, growth = set(), peak_growth(stack.prefill.family()[0])
    with ThreadPoolExecutor(2) as threads:
        bodies = [{"messages": user("Hi", *some), **options} for some in (photos[:2], photos[2:])]
        asking = [threads.submit(http.ask, stack.router, body) for body in bodies]
        while wait(asking, 0.05).not_done:
            exposed = stack.prefill.get("/metrics")
            states = ({"stage": "decoded", "state": state} for state in ("held", "waiting"))
            seen.add(tuple(sum_of_samples(exposed, PIXELS, labels) for labels in states))
    assert all(each.result()["choices"] for each in asking)
    assert max(held for held, _ in seen) == 96e6 and any(waiting for _, waiting in seen)
    assert growth() < 1600
    assert stack.prefill.metric(PIXELS) == 0


def test_ten_times_the_media_that_fits_stays_within_the_bound(stack, record_property):
    worker, sizes = stack.prefill.family()[0], []
    for _ in range(10):
        flood(stack, "/tokenize", large_pictures(9))
        assert 0.5 * MEMORY_BYTES < stack.prefill.metric("pdserve_media_memory_bytes") <= MEMORY_BYTES
        sizes.append(worker.memory_info().rss >> 20)
    record_property("worker_mebibytes", sizes)
