"""`make vllm-drift VLLM=0.37.0`: lists what we use of vLLM that has changed since the newest release that we support.

It installs both releases without their dependencies and reads their source, so it needs no GPU. What we use is
taken from our own source: each name that we import from vLLM, and of the classes among them and in `_REACHED`, each
member whose name appears in our code. It also compares the structures that we decode, field by field, and lists each
call of ours whose arguments the new release would refuse. It cannot see a change of behaviour.
"""

import argparse
import ast
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pdserve_engine.vllm.compat import decoded
from pdserve_engine.vllm.compat.checks import calls
from pdserve_engine.vllm.compat.checks.hooks import HOOKS
from pdserve_engine.vllm.compat.releases import SUPPORTED, Release
from scripts import releases

_CLI_NAMES = (
    "BaseFrontendArgs",
    "make_arg_parser",
    "resolve_default_chat_template_kwargs",
    "validate_parsed_serve_args",
)
# What we reach with no import that names it, such as classes whose instances vLLM hands us.
_REACHED = (
    "vllm.config:CacheConfig",
    "vllm.config:ModelConfig",
    "vllm.config:MultiModalConfig",
    "vllm.config:SchedulerConfig",
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector:NixlBaseConnector",
    *(f"{SUPPORTED[-1].cli_args}:{name}" for name in _CLI_NAMES),
    "vllm.multimodal.parse:MultiModalDataParser",
    "vllm.outputs:CompletionOutput",
    "vllm.outputs:RequestOutput",
    "vllm.parser.abstract_parser:Parser",
    "vllm.renderers.base:BaseRenderer",
    "vllm.v1.engine.detokenizer:FastIncrementalDetokenizer",
    "vllm.v1.engine.output_processor:RequestOutputCollector",
    "vllm.v1.engine:EngineCoreOutput",
    "vllm.v1.metrics.stats:SchedulerStats",
    "vllm.v1.outputs:KVConnectorOutput",
)

Function = ast.FunctionDef | ast.AsyncFunctionDef


def _signature(function: Function) -> list[str]:
    """Lists a function's parameters without annotations, which change far more often than the form of a call."""
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    required = len(positional) - len(args.defaults)
    parts = [arg.arg + "=" * (i >= required) for i, arg in enumerate(positional)]
    parts += ["*"] * bool(args.vararg or args.kwonlyargs)
    parts += [arg.arg + "=" * bool(default) for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    return parts + ["**"] * bool(args.kwarg) + ["(async)"] * isinstance(function, ast.AsyncFunctionDef)


def _bindable(function: Function) -> inspect.Signature:
    args, parameter = function.args, inspect.Parameter
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults

    def named(names: list[ast.arg], values: Sequence[ast.expr | None], kind: Any) -> list[inspect.Parameter]:
        pairs = zip(names, values, strict=True)
        return [parameter(arg.arg, kind, default=default or parameter.empty) for arg, default in pairs]

    return inspect.Signature(
        [
            *named(positional, defaults, parameter.POSITIONAL_OR_KEYWORD),
            *([parameter(args.vararg.arg, parameter.VAR_POSITIONAL)] if args.vararg else []),
            *named(args.kwonlyargs, args.kw_defaults, parameter.KEYWORD_ONLY),
            *([parameter(args.kwarg.arg, parameter.VAR_KEYWORD)] if args.kwarg else []),
        ]
    )


def _fields(node: ast.stmt | None) -> dict[str, str]:
    """A class's fields with their types, or the keys of the dictionaries that a function writes."""
    if isinstance(node, ast.ClassDef):
        annotated = (part for part in node.body if isinstance(part, ast.AnnAssign))
        return {ast.unparse(part.target): ast.unparse(part.annotation) for part in annotated}
    keys: list[str] = []
    for part in ast.walk(node) if node else ():
        if isinstance(part, ast.Dict):
            keys += (str(key.value) for key in part.keys if isinstance(key, ast.Constant))
        elif isinstance(part, ast.Call) and ast.unparse(part.func) == "dict":
            keys += filter(None, (keyword.arg for keyword in part.keywords))
    return dict.fromkeys(keys, "")


def _member(node: ast.stmt | None, name: str) -> ast.stmt | None:
    body = node.body if isinstance(node, ast.ClassDef) else []
    return next((part for part in reversed(body) if name in _defined(part)), None)


class Source:
    """One release's Python files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._module = cache(self._parse)

    def _parse(self, module: str) -> tuple[list[ast.stmt], str]:
        """Returns a module's statements, and the package that its relative imports start from."""
        base = self._folder.joinpath(*module.split("."))
        for path, package in ((base / "__init__.py", module), (base.with_suffix(".py"), module.rpartition(".")[0])):
            if path.exists():
                return ast.parse(path.read_bytes()).body, package
        return [], ""

    def find(self, module: str, name: str) -> ast.stmt | None:
        statements, package = self._module(module)
        for node in reversed(statements):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
                        return self.find(".".join(filter(None, (parent, node.module))), alias.name)
            elif name in _defined(node):
                return node
        return None

    def resolve(self, dotted: str) -> ast.stmt | None:
        """Finds the definition of a dotted name, which is in a module or is a member of a class there."""
        module, _, name = dotted.replace(":", ".").rpartition(".")
        if self._module(module)[0]:
            return self.find(module, name)
        return _member(self.resolve(module), name) if module else None

    def misfit(self, call: calls.Call) -> str | None:
        node = self.resolve(call.target)
        if node is None:
            return "gone"
        if isinstance(node, ast.ClassDef) and not _member(node, "__init__"):
            unknown = [name for name in call.keywords if name not in _fields(node)]
            return f"no field {unknown[0]!r}" if unknown else None
        function = _member(node, "__init__") or node
        if not isinstance(function, Function):
            return None
        bound = function is not node or "classmethod" in map(ast.unparse, function.decorator_list)
        return replace(call, on_instance=call.on_instance or bound).misfit(_bindable(function))

    def describe(self, module: str, name: str) -> dict[str, list[str]]:
        """Maps a name, and if it is a class each of its members, to its signature."""
        node = self.find(module, name)
        if not isinstance(node, ast.ClassDef):
            return {} if node is None else {name: _signature(node) if isinstance(node, Function) else []}
        members: dict[str, list[str]] = {}
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                members[part.attr] = []
        for part in node.body:
            members |= dict.fromkeys(_defined(part), _signature(part) if isinstance(part, Function) else [])
        return {name: []} | {f"{name}.{member}": signature for member, signature in members.items()}


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _our_uses() -> tuple[set[tuple[str, str]], set[str]]:
    """What we take from vLLM's modules, and every word that could name a member or an environment variable."""
    named = (*_REACHED, *(hook.owner if ":" in hook.owner else f"{hook.owner}:{hook.name}" for hook in HOOKS))
    places = (entry.partition(":") for entry in named)
    imports, words = {(module, name.partition(".")[0]) for module, _, name in places}, {"__init__"}
    for path in calls.SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "vllm":
                imports |= {(str(node.module), alias.name) for alias in node.names}
            for field in ("attr", "arg", "name", "value"):
                if isinstance(word := getattr(node, field, None), str):
                    words.add(word)
    return imports, words


def _edits(before: Sequence[str], after: Sequence[str]) -> str:
    removed = [f"-{part}" for part in before if part not in after]
    return " ".join([*removed, *(f"+{part}" for part in after if part not in before)])


def _refused_calls(old: Source, new: Source, release: Release) -> Iterator[str]:
    """Yields our calls that fit the old release and not the new. Inheritance is not followed, so some fit neither."""
    for call in calls.made_on(release):
        if (problem := new.misfit(call)) and not old.misfit(call):
            yield f"{call.target}: refuses our call at {call.place} ({problem})"


def _changed_structures(old: Source, new: Source, release: Release) -> Iterator[str]:
    for owner, ours in decoded.structures(release):
        before, after = (_fields(source.resolve(owner)) for source in (old, new))
        if broken := [name for name in ours if before.get(name) != after.get(name)]:
            was = [f"{name}: {before.get(name)}".removesuffix(": ") for name in broken]
            now = [f"{name}: {kind}".removesuffix(": ") for name, kind in after.items() if before.get(name) != kind]
            yield f"{owner.replace(':', '.')}: decoded by us, {_edits(was, now)}"


def changes(old: Path, new: Path, release: Release = SUPPORTED[-1]) -> Iterator[str]:
    """Yields each change that affects us between the sources in two folders. `release` is the one in `old`."""
    imports, words = _our_uses()
    both = Source(old), Source(new)
    yield from _refused_calls(*both, release)
    yield from _changed_structures(*both, release)
    for module, name in sorted(imports):
        before, after = (source.describe(module, name) for source in both)
        if before and not after:
            yield f"{module}.{name}: gone"
            continue
        for key, signature in before.items():
            if key != name and key.rpartition(".")[2] not in words:
                continue
            if key not in after:
                yield f"{module}.{key}: gone"
            elif after[key] != signature:
                yield f"{module}.{key}: {_edits(signature, after[key]) or 'parameters reordered'}"
    known = [set(re.findall(r"VLLM_\w+", (folder / "vllm/envs.py").read_text())) for folder in (old, new)]
    yield from (f"${variable}: gone" for variable in sorted(words & known[0] - known[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", help="An official release. Default: the newest.")
    new = releases.official(parser.parse_args().version)
    found = list(changes(releases.official(f"{SUPPORTED[-1]}.0"), new))
    release = next(new.glob("vllm-*.dist-info")).name.removesuffix(".dist-info")
    print(
        f"{release} against {SUPPORTED[-1]}.0: {len(found)} changes (+ added, - removed, = has a default)",
        *found,
        sep="\n",
    )


if __name__ == "__main__":
    main()
