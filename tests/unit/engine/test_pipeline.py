"""The text pipeline does not depend on chunking, or on where it was rebuilt."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_engine.scripted.renderer import EOS, _Detokenizer
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.text.stops import StopFinder
from pdserve_engine.types import Candidate, Output, Plan

words = st.text("ab 안🙂", min_size=1, max_size=24)
stops = st.lists(st.text("ab안", min_size=1, max_size=4), max_size=3)


def run(plan, tokens, cuts=(), rebuild=False):
    pipeline, text, entries = Pipeline(plan, _Detokenizer()), "", []
    for start, end in itertools.pairwise(sorted({0, *(cut % len(tokens) for cut in cuts), len(tokens)})):
        if rebuild:
            pipeline = Pipeline(plan, _Detokenizer())
            assert all(map(pipeline.catch_up, tokens[:start]))
        rows = [[Candidate(token, -1.0, 1)] for token in tokens[start:end]]
        delta = pipeline.feed(Output(tokens[start:end], rows, stopped=end == len(tokens)))
        assert len(delta.logprobs) == len(delta.token_ids)
        text, entries = text + delta.text, [*entries, *delta.logprobs]
        if delta.finish:
            return text, entries, delta.finish, delta.stop_reason, pipeline.token_ids
    raise AssertionError("the choice never finished")


@settings(max_examples=500, derandomize=True, deadline=None)
@given(words, stops, st.booleans(), st.integers(0, 6), st.integers(1, 70), st.lists(st.integers(0, 99)), st.booleans())
def test_chunking_and_resuming_change_nothing(text, stop, include, least, most, cuts, rebuild):
    plan = Plan(n=1, max_tokens=most, min_tokens=least, stop=stop, include_stop=include, logprobs=0)
    tokens = [*text.encode(), EOS]
    assert run(plan, tokens, cuts, rebuild) == run(plan, tokens)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3), max_size=12), stops.filter(bool), st.booleans())
def test_text_ends_at_the_stop_string_that_is_complete_first(pieces, stop, include):
    whole = "".join(pieces)
    hits = [(end, s) for end in range(len(whole) + 1) for s in stop if whole[:end].endswith(s)]
    finder, sent = StopFinder(stop, include), ""
    for piece in pieces:
        text, found = finder.feed(piece, active=True)
        sent += text
        if found:
            end, first = hits[0]
            assert (sent, found) == (whole[: end if include else end - len(first)], first)
            return
    assert not hits and sent + finder.flush() == whole


def test_only_what_may_start_a_stop_string_is_held_back():
    assert StopFinder(["</answer>"], False).feed("4 < 5 </a", active=True) == ("4 < 5 ", None)


def test_tokens_beyond_the_engines_rows_keep_their_place():
    pipeline = Pipeline(Plan(n=1, max_tokens=9, logprobs=1), _Detokenizer())
    delta = pipeline.feed(Output([*b"abc"], [[Candidate(97, -1.0, 1)]]))
    assert [(entry.texts[0], entry.row[0].logprob) for entry in delta.logprobs] == [("a", -1), ("b", None), ("c", None)]
