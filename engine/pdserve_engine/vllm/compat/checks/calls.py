"""Our calls into vLLM, as our own source has them. Imports neither vLLM nor torch.

Many run only once the weights have loaded, or with a certain request. Read from the source, they can all be held
against a release beforehand, and no list of them goes out of date. A call that only some releases take has to
stand under an `if` on a switch of `releases.installed()`.
"""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdserve_engine.vllm.compat.releases import Release

SOURCE = Path(__file__).parents[2]

# The names by which our code holds vLLM's main objects, with or without an underscore or an owner in front.
_INSTANCES = {
    "llm.renderer": "vllm.renderers.base.BaseRenderer",
    "llm": "vllm.v1.engine.async_llm.AsyncLLM",
    "online": "vllm.renderers.online_renderer.OnlineRenderer",
}
_RELEASE = ("release", "releases.installed()")


@dataclass(frozen=True)
class Call:
    place: str
    target: str
    """The full dotted name of a function, a class or a method."""
    on_instance: bool
    positional: int
    keywords: tuple[str, ...]
    whole: bool
    """Whether the source shows all of the call's arguments, with none unpacked at run time."""

    def misfit(self, signature: inspect.Signature) -> str | None:
        """Why a function of this signature would refuse the call. A method's signature starts with `self`."""
        bind = signature.bind if self.whole else signature.bind_partial
        try:
            bind(*range(self.positional + self.on_instance), **dict.fromkeys(self.keywords))
        except TypeError as error:
            return str(error)
        return None


def _holds(test: ast.expr, release: Release) -> bool | None:
    """The value of an `if` test on this release, or None if the release's switches do not settle it."""
    match test:
        case ast.UnaryOp(ast.Not(), operand) if (holds := _holds(operand, release)) is not None:
            return not holds
        case ast.BoolOp(operator, values):
            settles = isinstance(operator, ast.Or)
            return settles if any(_holds(value, release) is settles for value in values) else None
        case ast.Attribute(owner, name) if ast.unparse(owner) in _RELEASE:
            return bool(getattr(release, name))
    return None


def _reached(nodes: ast.AST | Sequence[Any], release: Release) -> Iterator[ast.AST]:
    """Every node but those that only other releases reach, in the order of the source."""
    for node in nodes if isinstance(nodes, Sequence) else [nodes]:
        if isinstance(node, ast.If | ast.IfExp) and (holds := _holds(node.test, release)) is not None:
            branch = node.body if holds else node.orelse
            yield from _reached(branch, release)
            if isinstance(branch, list) and any(isinstance(step, ast.Return | ast.Raise) for step in branch):
                return
        elif isinstance(node, ast.AST):
            yield node
            for _, value in ast.iter_fields(node):
                if isinstance(value, ast.AST | list):
                    yield from _reached(value, release)


def _target(function: str, imported: Mapping[str, str]) -> tuple[str, bool] | None:
    first, dot, rest = function.partition(".")
    if first in imported:
        return imported[first] + dot + rest, False
    owner, _, method = function.rpartition(".")
    held = f".{owner}".replace("._", ".")
    return next(((f"{kind}.{method}", True) for name, kind in _INSTANCES.items() if held.endswith(f".{name}")), None)


def _keywords(call: ast.Call, written: Mapping[str, ast.expr]) -> Iterator[str | None]:
    """The names of a call's keyword arguments. None stands for those that the source does not spell out."""
    for keyword in call.keywords:
        unpacked = written.get(keyword.value.id) if isinstance(keyword.value, ast.Name) else keyword.value
        if keyword.arg is None and isinstance(unpacked, ast.Dict):
            yield from (str(key.value) if isinstance(key, ast.Constant) else None for key in unpacked.keys)
        else:
            yield keyword.arg


def _in_file(path: Path, release: Release) -> Iterator[Call]:
    imported: dict[str, str] = {}
    written: dict[str, ast.expr] = {}
    for node in _reached(ast.parse(path.read_bytes()), release):
        match node:
            case ast.ImportFrom(str(module), names) if module.partition(".")[0] == "vllm":
                imported |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in names}
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                written = {}
            case ast.Assign([ast.Name(name)], value):
                written[name] = value
            case ast.Call() if "(" not in (name := ast.unparse(node.func)) and (found := _target(name, imported)):
                keywords = list(_keywords(node, written))
                positional = sum(not isinstance(argument, ast.Starred) for argument in node.args)
                whole = positional == len(node.args) and None not in keywords
                yield Call(f"{path.name}:{node.lineno}", *found, positional, tuple(filter(None, keywords)), whole)


def made_on(release: Release) -> list[Call]:
    return [call for path in sorted(SOURCE.rglob("*.py")) for call in _in_file(path, release)]
