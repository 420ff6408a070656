"""Families that vLLM's CPU build runs only with certain flags, or not for every request."""

from types import SimpleNamespace

import pytest

from pdserve_engine.config import EngineConfig
from pdserve_engine.errors import ServeError, SetupError
from pdserve_engine.types import Plan, Prompt
from pdserve_engine.vllm import cpu
from pdserve_engine.vllm.startup import flags


def model(hybrid=False, mla=False, **settings):
    text = SimpleNamespace(**settings)
    return SimpleNamespace(is_hybrid=hybrid, is_attention_free=False, use_mla=mla, hf_text_config=text)


GDN = model(hybrid=True, linear_num_value_heads=2)


def fitted(family, *given):
    parsed = flags.parse(EngineConfig(role="decode", model="m", kv_port=1, flags=given), "cpu")
    cpu.fit(parsed.args, parsed.given, "decode", family)
    return parsed.args


@pytest.mark.parametrize(
    ("family", "others", "setting", "value", "against"),
    [
        (model(), [], "enable_chunked_prefill", False, "--enable-chunked-prefill"),
        (model(hybrid=True), [], "enable_prefix_caching", False, "--enable-prefix-caching"),
        (GDN, [], "dtype", "bfloat16", "--dtype=float32"),
        (model(), ["--kv-cache-dtype=fp8"], "dtype", "bfloat16", "--dtype=float32"),
        (model(mla=True), [], "max_num_seqs", 1, "--max-num-seqs=2"),
    ],
)
def test_a_family_gets_what_it_needs_and_a_flag_against_it_is_refused(
    monkeypatch, family, others, setting, value, against
):
    monkeypatch.setattr(cpu, "has_fp8", lambda: True)
    assert getattr(fitted(family, *others), setting) == value
    with pytest.raises(SetupError, match=f"{against.partition('=')[0]} is not supported: on a CPU"):
        fitted(family, *others, against)


def test_an_fp8_cache_is_refused_on_a_cpu_that_lacks_it(monkeypatch):
    monkeypatch.setattr(cpu, "has_fp8", lambda: False)
    with pytest.raises(SetupError, match=r"--kv-cache-dtype.*AVX-512"):
        fitted(model(), "--kv-cache-dtype=fp8")


def prompt(tokens=3, temperature=0, stateful=False):
    return Prompt(Plan(n=1, max_tokens=1, stateful=stateful, sampling={"temperature": temperature}), [1] * tokens)


@pytest.mark.parametrize(
    ("family", "speculation", "refused", "reason"),
    [
        (GDN, None, prompt(tokens=2), "at least 3 tokens"),
        (model(), object(), prompt(temperature=0.1), "unless temperature is 0"),
        (model(mla=True), None, prompt(stateful=True), "cannot take a seed"),
    ],
)
def test_a_request_that_would_kill_it_or_come_out_wrong_is_refused(family, speculation, refused, reason):
    requests = cpu.Requests(SimpleNamespace(model_config=family, speculative_config=speculation))
    requests.check(prompt())
    with pytest.raises(ServeError, match=reason):
        requests.check(refused)
