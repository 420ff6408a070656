"""What a worker keeps of the prompts that it has seen, for a router that joins later."""

from pdserve.worker.capacity.account import Account, AccountEntry, Watcher
from pdserve_proto.v1 import worker_pb2 as wb


def serve(account, marks, tokens):
    AccountEntry(account, wb.Hint(router_id="first", marks=marks)).has_kv(tokens)


def told_to_a_new_router(account):
    watcher, seen = Watcher("second", lambda: None), []
    with account.watched(watcher):
        while True:
            account.report(watcher, status := wb.WorkerStatus())
            if not status.seen:
                return seen
            seen += [(list(prompt.marks), prompt.tokens) for prompt in status.seen]


def test_a_prompt_with_no_marks_and_no_tokens_is_not_kept():
    account = Account(cache_tokens=100)
    for marks, tokens in (([], 0), ([7], 0), ([], 0), ([], 5)):
        serve(account, marks, tokens)
    assert told_to_a_new_router(account) == [([7], 0), ([], 5)]


def test_prompts_that_never_fill_the_cache_are_bounded_and_the_newest_stay():
    account = Account(cache_tokens=100)
    for number in range(25_000):
        serve(account, [number], 0)
    seen = told_to_a_new_router(account)
    assert 10_000 < len(seen) < 22_000 and seen[-1] == ([24_999], 0)
