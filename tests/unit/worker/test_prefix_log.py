"""What a worker keeps of the prompts that it has seen, for a router that joins later."""

from pdserve.worker.capacity.account import Activity, Watcher
from pdserve_proto.v1 import worker_pb2 as wb


def serve(activity, marks, tokens):
    with activity.call(wb.Hint(router_id="first", marks=marks), computes=True, streams=1) as entry:
        entry.has_kv(tokens)


def told_to_a_new_router(activity):
    watcher, seen = Watcher("second", lambda: None), []
    with activity.watched(watcher):
        while True:
            activity.report(watcher, status := wb.WorkerStatus())
            if not status.seen:
                return seen
            seen += [(list(prompt.marks), prompt.tokens) for prompt in status.seen]


def test_a_prompt_with_no_marks_and_no_tokens_is_not_kept():
    activity = Activity(cache_tokens=100)
    for marks, tokens in (([], 0), ([7], 0), ([], 0), ([], 5)):
        serve(activity, marks, tokens)
    assert told_to_a_new_router(activity) == [([7], 0), ([], 5)]


def test_prompts_that_never_fill_the_cache_are_bounded_and_the_newest_stay():
    activity = Activity(cache_tokens=100)
    for number in range(25_000):
        serve(activity, [number], 0)
    seen = told_to_a_new_router(activity)
    assert 10_000 < len(seen) < 22_000 and seen[-1] == ([24_999], 0)
