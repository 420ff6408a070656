"""Tells a wrong answer from rounding.

Two runs of one prompt round differently, so their tokens may part where nothing is wrong. Up to and including the
position where they part, though, both have read the same tokens. So their logprobs have to agree within a tolerance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pdserve_proto.v1 import inference_pb2 as pb

Verdict = Literal["same", "noise", "wrong"]

TRIES = 6
# Rounding sends a few draws in a hundred another way. A wrong seed sends most of them.
_SAMPLER_FAULT_SHARE = 0.4
_FULL_PRECISION, _HALF_PRECISION, _QUANTIZED_KV = 0.01, 0.5, 1.0


def tolerance(pairing: Mapping[str, str]) -> float:
    """How far logprobs may differ in the workers' number formats. The scripted engine names none, and is exact."""
    if pairing.get("kv_cache_dtype", "auto") not in ("auto", "bfloat16", "float16"):
        return _QUANTIZED_KV
    return _FULL_PRECISION if pairing.get("dtype", "float32").endswith("float32") else _HALF_PRECISION


@dataclass(frozen=True)
class Difference:
    logprob: float
    """The largest difference in logprob, over the likeliest tokens at every position that can be compared."""
    parted: int
    """How many choices have different tokens in the two answers."""
    positions: int = 1
    """How many token positions could be compared."""


def _gap(ours: pb.TokenLogprobs, theirs: pb.TokenLogprobs) -> float:
    known = {entry.token_id: entry.logprob for entry in theirs.top}
    shared = [(entry.logprob, known[entry.token_id]) for entry in ours.top if entry.token_id in known]
    gaps = [0 if one == other else abs(one - other) for one, other in shared]
    return max(gaps) if gaps and not any(map(math.isnan, gaps)) else math.inf


def compare(ours: Sequence[pb.ChoiceDelta], theirs: Sequence[pb.ChoiceDelta]) -> Difference:
    if [len(choice.logprobs) for choice in ours] != [len(choice.logprobs) for choice in theirs]:
        return Difference(math.inf, parted=1)
    largest, parted, positions = 0.0, 0, 0
    for one, other in zip(ours, theirs, strict=True):
        for at_one, at_other in zip(one.logprobs, other.logprobs, strict=True):
            largest, positions = max(largest, _gap(at_one, at_other)), positions + 1
            if at_one.chosen.token_id != at_other.chosen.token_id:
                parted += 1
                break
    return Difference(largest, parted, positions)


def verdict(tries: Sequence[Difference], allowed: float) -> Verdict | None:
    """Judges a case, or returns None to ask for a try with another prompt.

    A fault depends on a prompt's length and so comes back, whereas noise depends on its content.
    """
    over = sum(each.logprob > allowed for each in tries)
    # In 16 bits, rounding now and then picks another expert, which moves logprobs a long way.
    if over >= (1 if allowed == _FULL_PRECISION else 2):
        return "wrong"
    if not over and not tries[-1].parted:
        return "same" if len(tries) == 1 else "noise"
    if len(tries) < TRIES:
        return None
    # With equal logprobs, only the sampler is left to blame.
    share = sum(each.parted for each in tries) / sum(each.positions for each in tries)
    often = allowed == _FULL_PRECISION or share >= _SAMPLER_FAULT_SHARE
    return "wrong" if often and all(each.parted for each in tries) else "noise"
