"""NIXL's rules for two engines whose KV is spread differently."""

import pytest
from msgspec.structs import asdict

from pdserve.router.fleet.pairing import misfit
from pdserve_engine.types import KvShape
from pdserve_proto.v1 import worker_pb2 as wb


def shape(size, **fields):
    return wb.KvShape(**asdict(KvShape(size, **{"kv_heads": 4, "layout": "LBHNC", **fields})))


TOKENS_FIRST = {"layout": "LBNHC", "contiguous_heads": False}


@pytest.mark.parametrize(
    ("prefill", "decode", "reason"),
    [
        (shape(1), shape(8), ""),
        (shape(4), shape(2), ""),
        (shape(8), shape(8), ""),
        (shape(8), shape(16), ""),
        (shape(2), shape(3), "one must divide the other"),
        (shape(8), shape(4), "may not exceed both decode's and the 4 KV heads"),
        (shape(8, latent=True), shape(4, latent=True), ""),
        (shape(8, recurrent=True), shape(4, recurrent=True), ""),
        (shape(1), shape(1, **TOKENS_FIRST), "layout LBHNC on prefill and LBNHC on decode"),
        (shape(1), shape(2, **TOKENS_FIRST, converts_layout="LBHNC"), ""),
        (shape(1, latent=True), shape(2, **TOKENS_FIRST, latent=True), ""),
        (shape(2, **TOKENS_FIRST), shape(2, **TOKENS_FIRST), ""),
        (shape(1, **TOKENS_FIRST), shape(2, **TOKENS_FIRST), "cannot be split by head"),
        (shape(6, context_parallel_size=2), shape(6, context_parallel_size=3), "one must divide the other"),
        (shape(2, recurrent=True), shape(2, recurrent=True, context_parallel_size=2), "needs them equal"),
        (shape(2, pipeline_parallel_size=2), shape(2), ""),
        (shape(2, pipeline_parallel_size=2), shape(2, context_parallel_size=2), "needs both to be 1"),
        pytest.param(wb.KvShape(), wb.KvShape(), "", id="workers of the first release"),
    ],
)
def test_a_pair_fits_or_is_told_why_not(prefill, decode, reason):
    found = misfit(prefill, decode)
    assert reason in found and bool(found) == bool(reason)
