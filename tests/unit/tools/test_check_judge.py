"""The rule by which `pdserve check` tells a wrong answer from rounding."""

import io
import math

import pytest
from PIL import Image

from pdserve.tools.check import cases, judge
from pdserve.tools.check.judge import Difference
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb


def answer(*rows):
    """Each row maps tokens to logprobs, the chosen one first."""
    tops = [[{"token_id": token, "logprob": value} for token, value in row.items()] for row in rows]
    return [pb.ChoiceDelta(logprobs=[{"chosen": top[0], "top": top} for top in tops])]


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (answer({1: -0.5, 2: -0.75}, {3: -1}), Difference(0, 0, 2)),
        (answer({1: -0.5, 2: -0.75}, {3: -3}), Difference(2, 0, 2)),
        pytest.param(answer({2: -0.5, 1: -0.75}, {9: -9}), Difference(0.25, 1, 1), id="nothing counts after a tie"),
        (answer({7: -0.5, 8: -0.75}, {3: -1}), Difference(math.inf, 1, 1)),
        (answer({1: -0.5, 2: math.nan}, {3: -1}), Difference(math.inf, 0, 2)),
        (answer({1: -0.5, 2: -0.75}), Difference(math.inf, 1, 1)),
    ],
)
def test_logprobs_are_compared_for_as_long_as_both_have_read_the_same_tokens(theirs, expected):
    assert judge.compare(answer({1: -0.5, 2: -0.75}, {3: -1}), theirs) == expected


CLOSE, FAR = Difference(0.001, 0, 8), Difference(3, 1, 1)
TIE, AT_ONCE = Difference(0.001, 1, 5), Difference(0.001, 1, 1)


@pytest.mark.parametrize(
    ("dtype", "tries", "verdict"),
    [
        ("float32", [CLOSE], "same"),
        ("float32", [Difference(0.1, 0)], "wrong"),
        ("bfloat16", [Difference(0.1, 0)], "same"),
        ("bfloat16", [TIE, CLOSE], "noise"),
        ("bfloat16", [FAR, *[CLOSE] * 5], "noise"),
        ("bfloat16", [FAR, CLOSE, FAR], "wrong"),
        ("bfloat16", [TIE] * 6, "noise"),
        ("bfloat16", [AT_ONCE] * 6, "wrong"),
        ("float32", [TIE] * 6, "wrong"),
    ],
)
def test_a_doubtful_case_is_tried_until_it_is_clear(dtype, tries, verdict):
    allowed = judge.tolerance({"dtype": f"torch.{dtype}", "kv_cache_dtype": "auto"})
    verdicts = [judge.verdict(tries[:count], allowed) for count in range(1, len(tries) + 1)]
    assert verdicts == [None] * (len(tries) - 1) + [verdict]


def test_the_cases_lie_on_every_side_of_block_and_window_edges():
    found = list(cases.cases(wb.WorkerInfo(kv_block_size=16, attention_windows=[100], takes_pictures=True)))
    for edge in (16, 32, 100, 112, 115, 131):
        assert {cases.Case(edge + step, seeded) for step in (-1, 0, 1) for seeded in (False, True)} <= set(found)
        assert cases.Case(edge - 3, resumed=True) in found
    assert all(len(case.request(range(50), 0).token_ids.ids) == case.tokens for case in found)
    picture = cases.Case().request((), 0).chat.messages[0].parts[0].image.data
    assert len(Image.open(io.BytesIO(picture)).getcolors()) == 64
