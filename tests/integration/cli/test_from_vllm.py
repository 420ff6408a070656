"""docs/from-vllm.md lists just what the installed vLLM has and we lack."""

import re

from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from pdserve.cli import launch_line, main
from pdserve.cli.up import flag_sharing
from pdserve_engine.vllm import denied
from pdserve_engine.vllm.startup import flags, refused
from tests.support.paths import ROOT

PAGE = (ROOT / "docs" / "from-vllm.md").read_text()


def assert_listed(heading, theirs, lacking):
    """A name under "later releases" need not be in the installed one."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    listed = set()
    for cell in re.findall(r"^\| (.*?) \|", section, re.MULTILINE):
        always, _, later = cell.lower().partition("later releases:")
        listed |= {*re.findall("`(.+?)`", always), *theirs.intersection(re.findall("`(.+?)`", later))}
    assert listed == lacking


async def test_routes(pair):
    app = build_app(flags.read([]).args, ("generate",))
    theirs = {*app.openapi()["paths"], *(route.path for route in app.routes if hasattr(route, "path"))}
    lacking = set()
    for path in theirs:
        # A route that exists answers 405 to a method that it does not take.
        async with pair.session.patch(pair.router.url + path) as response:
            assert response.status in (404, 405)
            lacking |= {path} if response.status == 404 else set()
    assert_listed("Routes that are not served", theirs, lacking)


def test_fields():
    theirs = {
        name for kind in (ChatCompletionRequest, CompletionRequest, ResponsesRequest) for name in kind.model_fields
    }
    assert_listed("Fields that are refused", theirs, theirs & {*denied.FIELDS, *denied.SAMPLING})


def test_replaced_flags():
    names = {f"--{name.replace('_', '-')}": name for name in vars(flags.read([]).args)}
    replaced = refused.REPLACED | refused.REPLACED_ON_DECODE | refused.PARTLY
    assert_listed("Flags that get a note", set(names), {flag for flag, name in names.items() if name in replaced})


def test_flags():
    names = {f"--{name.replace('_', '-')}": name for name in vars(flags.read([]).args) if name != "model_tag"}
    ours = {*main.command_parser("router").flags, *main.command_parser("decode").flags, *launch_line.RENAMED}
    lacking = {flag for flag, name in names.items() if flag not in ours and flags.why_refused(name)}
    assert_listed("Flags that are refused", set(names), lacking | (names.keys() & flag_sharing.REFUSED.keys()))
    assert {names[flag] for flag in lacking} <= refused.REASONS.keys()
    # A worker that is given one of the router's flags says where it belongs, unless it asks for what is so.
    taken = {names[flag] for flag in ours & names.keys()}
    assert refused.TAKEN_EARLIER.keys() <= taken <= {*refused.TAKEN_EARLIER, *refused.ALWAYS_SO}
