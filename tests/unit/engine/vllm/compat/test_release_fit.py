"""The check at start of our calls into vLLM, and of the structures that we decode."""

from dataclasses import replace

import msgspec
import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata

from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.compat import decoded, releases
from pdserve_engine.vllm.compat.checks import calls, fit, hooks

RELEASE = releases.installed()


@pytest.fixture
def misfits(tmp_path, monkeypatch):
    def of(source, release=RELEASE):
        (tmp_path / "ours.py").write_text(f"from vllm.inputs import tokens_input\n{source}")
        monkeypatch.setattr(calls, "SOURCE", tmp_path)
        return "\n".join(fit.misfits(release))

    return of


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("tokens_input([1], salt='')", "unexpected keyword argument 'salt'"),
        ("tokens_input()", "missing a required argument"),
        ("options = {'salt': ''}\ntokens_input([1], **options)", "'salt'"),
        ("self._llm.abort('id', outer=True)", "AsyncLLM.abort does not fit our call at ours.py:2"),
        ("llm.renderer.vanished()", "(gone)"),
        ("def later():\n from vllm.inputs import vanished\n vanished()", "(gone)"),
    ],
)
def test_a_call_that_vllm_would_refuse_is_found(misfits, source, problem):
    assert problem in misfits(source)


@pytest.mark.parametrize(
    "source",
    [
        "tokens_input([1], cache_salt='')",
        "tokens_input(*unknown, **unknown)",
        "self._llm.abort('id', internal=True)",
        "online.parser(1, 2)",
    ],
)
def test_a_call_that_fits_passes(misfits, source):
    assert not misfits(source)


@pytest.mark.parametrize(
    "source",
    [
        "if release.tool_search:\n tokens_input()",
        "x = 1 if not releases.installed().tool_search else tokens_input()",
        "if other and release.tool_search:\n tokens_input()",
        "def f():\n if not release.tool_search:\n  return\n tokens_input()",
    ],
)
def test_a_call_is_held_only_against_the_releases_that_reach_it(misfits, source):
    assert [bool(misfits(source, replace(RELEASE, tool_search=on))) for on in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("switch", "problem"), [("template_config", "chat_template"), ("grouped_regions", "physical_blocks_per_")]
)
def test_each_break_between_0_35_and_0_36_stops_the_start(monkeypatch, switch, problem):
    monkeypatch.setattr(hooks, "installed", lambda: replace(RELEASE, **{switch: not getattr(RELEASE, switch)}))
    with pytest.raises(SetupError, match=problem):
        hooks.check("cuda")


def test_a_field_of_another_type_is_found(monkeypatch):
    monkeypatch.setitem(NixlAgentMetadata.__annotations__, "block_lens", dict[str, int])
    (problem,) = fit.misfits(RELEASE)
    assert "'block_lens' is of another type" in problem


def test_a_block_is_counted_once_though_each_group_lists_its_memory():
    """Attention's blocks are split in four for its kernel, and a recurrent state's are not."""
    fields = {"block_lens": [100, 100, 400, 400], "physical_blocks_per_group": [4, 1], "region_group_ids": [0, 0, 1, 1]}
    fields |= {"attn_backend_name": "", "kv_cache_layout": ""}
    assert msgspec.convert(fields, decoded.agent(replace(RELEASE, grouped_regions=True))).block_bytes == 800
