"""The drift report, on two made-up releases."""

import pytest

from scripts.vllm_drift import changes


def release(folder, scheduler, variables):
    files = {
        "vllm/envs.py": variables,
        "vllm/v1/core/sched/scheduler.py": "from .moved import Scheduler",
        "vllm/v1/core/sched/moved.py": f"class Scheduler:\n{scheduler}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_it_lists_changes_to_what_we_use_and_nothing_else(tmp_path):
    before = " def add_request(self, request): self.encoder_cache_mismatch_reqs = 1\n def unused(self): pass"
    after = " def add_request(self, request: int, wave=0): pass"
    old, new = release(tmp_path / "a", before, "VLLM_MEDIA_CONNECTOR, VLLM_OTHER"), release(tmp_path / "b", after, "")
    assert sorted(changes(old, new)) == [
        "$VLLM_MEDIA_CONNECTOR: gone",
        "vllm.v1.core.sched.scheduler.Scheduler.add_request: +wave=",
        "vllm.v1.core.sched.scheduler.Scheduler.encoder_cache_mismatch_reqs: gone",
    ]
    assert not list(changes(old, old))


NIXL = "vllm/distributed/kv_transfer/kv_connector/v1/nixl"
METADATA, HANDOFF, INPUTS = f"{NIXL}/metadata.py", f"{NIXL}/pull_scheduler.py", "vllm/inputs.py"
AGENT = "class NixlAgentMetadata:\n unread: int\n block_lens: list[int]"
SCHEDULER = "class NixlPullConnectorScheduler:\n def request_finished(self): return dict(tp_size=1, unread=2)"
TOKENS = "def tokens_input(ids, *, cache_salt=None): pass"


@pytest.mark.parametrize(
    ("name", "text", "edit", "expected"),
    [
        (METADATA, AGENT, ("block_lens", "sizes"), "decoded by us, -block_lens: list[int] +sizes: list[int]"),
        (METADATA, AGENT, ("list[int]", "int"), "decoded by us, -block_lens: list[int] +block_lens: int"),
        (METADATA, AGENT, ("unread", "other"), None),
        (HANDOFF, SCHEDULER, ("tp_size", "ranks"), "decoded by us, -tp_size +ranks"),
        (INPUTS, TOKENS, ("cache_salt", "salt"), "unexpected keyword argument 'cache_salt'"),
        (INPUTS, TOKENS, ("ids", "ids, kind"), "missing a required argument: 'kind'"),
    ],
)
def test_it_compares_what_we_decode_and_the_arguments_that_we_pass(tmp_path, name, text, edit, expected):
    folders = [release(tmp_path / side, " pass", "") for side in "ab"]
    for folder, source in zip(folders, (text, text.replace(*edit)), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    found = "\n".join(changes(*folders))
    assert expected in found if expected else not found
