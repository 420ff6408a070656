"""The drift report, on two made-up releases."""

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
    old, new = release(tmp_path / "a", before, "VLLM_MEDIA_CONNECTOR VLLM_OTHER"), release(tmp_path / "b", after, "")
    assert sorted(changes(old, new)) == [
        "$VLLM_MEDIA_CONNECTOR: gone",
        "vllm.v1.core.sched.scheduler.Scheduler.add_request: +wave=",
        "vllm.v1.core.sched.scheduler.Scheduler.encoder_cache_mismatch_reqs: gone",
    ]
    assert not list(changes(old, old))
