import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.tools.bench.targets.sse import EventParser


def parse(*pieces):
    parser = EventParser()
    return [event for piece in pieces for event in parser.feed(piece)] + parser.close()


one_line = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=12) | st.just("é日本🙂\u2028")
events = st.lists(st.tuples(st.sampled_from(["", "error"]), st.lists(one_line, min_size=1, max_size=3)), max_size=5)


@given(events, st.data())
def test_any_spelling_and_any_split_give_the_same_events(sent, data):
    lines = []
    for kind, values in sent:
        lines += data.draw(st.lists(st.sampled_from([": ping", ":", "id: 7", "retry: 5", ""]), max_size=2))
        lines += [f"event: {kind}"] if kind else []
        for value in values:
            space = " " if value.startswith(" ") else data.draw(st.sampled_from(["", " "]))
            lines += [f"data:{space}{value}", *data.draw(st.sampled_from([[], [": between"]]))]
        lines.append("")
    text = data.draw(st.sampled_from(["", "\ufeff"]))
    for line in lines:
        # After a CR, an empty line that ended in LF would read as the rest of a CRLF.
        endings = ["\r", "\r\n"] if not line and text.endswith("\r") else ["\n", "\r", "\r\n"]
        text += line + data.draw(st.sampled_from(endings))
    stream = (text.rstrip("\r\n") if data.draw(st.booleans()) else text).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=20)))

    expected = [(kind.encode(), "\n".join(values).encode()) for kind, values in sent]
    assert parse(*(stream[a:b] for a, b in itertools.pairwise([0, *cuts, len(stream)]))) == expected
    assert parse(*(bytes([byte]) for byte in stream)) == expected


@pytest.mark.parametrize("ending", [b"\n", b"\r", b"\r\n"])
def test_an_event_is_given_as_soon_as_its_blank_line_ends(ending):
    assert EventParser().feed(b"data: x" + 2 * ending) == [(b"", b"x")]


def test_a_line_may_be_of_any_length():
    piece = b"x" * 4096
    assert parse(b"data: ", *[piece] * 4096, b"\n\n") == [(b"", piece * 4096)]


def test_a_type_does_not_outlive_its_event():
    assert parse(b"event: error\n\ndata: a\n\nevent: ping\ndata: b\n\ndata: c") == [
        (b"", b"a"),
        (b"ping", b"b"),
        (b"", b"c"),
    ]
