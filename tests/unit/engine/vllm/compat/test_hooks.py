"""The check at start for the private parts of vLLM and NIXL."""

import ast
from pathlib import Path

import pytest

from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.compat.checks import hooks
from pdserve_engine.vllm.compat.checks.hooks import Symbol, Use


class Theirs:
    """Once had self._in_docstring."""

    def __init__(self):
        self._set = 1  # And self._in_comment = 1.
        self._set += self._only_read

    def _method(self, first, second, third=None):
        return self._used("text")


def test_the_installed_release_has_every_hook():
    hooks.check("cpu")


@pytest.mark.parametrize(
    ("hook", "present"),
    [
        (Symbol("", "_set", ""), True),
        (Symbol("", "_in_comment", ""), False),
        (Symbol("", "_in_docstring", ""), False),
        (Symbol("", "_only_read", ""), False),
        (Symbol("", "_method", "", ("first", "second")), True),
        (Symbol("", "_method", "", ("second", "first")), False),
        (Symbol("", "_gone", "", ("first",)), False),
    ],
)
def test_only_code_satisfies_the_check(hook, present):
    assert hook.is_in(Theirs) == present


def test_a_function_has_to_use_the_name_or_text():
    assert [Use("", name, "").is_in(Theirs._method) for name in ("_used", "text", "tex")] == [True, True, False]


@pytest.mark.parametrize("owner", ["vllm.v1.core.sched.scheduler:Scheduler", "vllm.v1.core.sched.scheduler:Gone"])
def test_a_missing_hook_stops_the_start_and_is_named(monkeypatch, owner):
    monkeypatch.setattr(hooks, "HOOKS", [Symbol(owner, "_gone_for_good", "to test")])
    with pytest.raises(SetupError, match="'_gone_for_good' that is needed to test"):
        hooks.check("cuda")


def test_a_module_that_does_not_load_stops_the_start_with_its_cause(monkeypatch, tmp_path):
    (tmp_path / "half_installed.py").write_text("raise ImportError('libcuda.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hooks, "HOOKS", [Symbol("half_installed:Scheduler", "schedule", "to test")])
    with pytest.raises(SetupError, match=r"cannot import half_installed:Scheduler \(libcuda\.so\.1: cannot open"):
        hooks.check("cuda")


def test_every_private_name_that_we_take_from_them_is_listed():
    """ruff keeps such names out of the rest of the source."""
    taken = set()
    for path in Path(hooks.__file__).parents[1].rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        private = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_" and n.attr[1] != "_"]
        ours = {n.attr for n in private if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
        methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        taken |= {n.attr for n in private if n.attr not in ours | (methods - {hook.name for hook in hooks.HOOKS})}
    assert "_try_schedule_encoder_inputs" in taken
    assert taken <= {hook.name for name, listed in vars(hooks).items() if name.endswith("HOOKS") for hook in listed}
