"""`make vllm-drift VLLM=0.36.0`: lists each vLLM name or signature that we use and that has changed since the newest
release that we support.

It installs both releases without their dependencies and reads their source, so it needs no GPU. What we use is
taken from our own source: each name that we import from vLLM, and of the classes among them and in `_REACHED`, each
member whose name appears in our code. It cannot see a change of behaviour.
"""

import argparse
import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pdserve_engine.vllm.compat.hooks import HOOKS
from pdserve_engine.vllm.compat.releases import SUPPORTED
from scripts import releases

ROOT = Path(__file__).parent.parent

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
    """Without annotations, which change far more often than what a call must look like."""
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    required = len(positional) - len(args.defaults)
    parts = [arg.arg + "=" * (i >= required) for i, arg in enumerate(positional)]
    parts += ["*"] * bool(args.vararg or args.kwonlyargs)
    parts += [arg.arg + "=" * bool(default) for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    return parts + ["**"] * bool(args.kwarg) + ["(async)"] * isinstance(function, ast.AsyncFunctionDef)


class Release:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._module = cache(self._parse)

    def _parse(self, module: str) -> tuple[list[ast.stmt], str]:
        """Its statements, and the package that its relative imports start from."""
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

    def describe(self, module: str, name: str) -> dict[str, list[str]]:
        """The name, and if it is a class its members, each with its signature."""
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
    for path in (ROOT / "engine/pdserve_engine/vllm").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "vllm":
                imports |= {(str(node.module), alias.name) for alias in node.names}
            for field in ("attr", "arg", "name", "value"):
                if isinstance(word := getattr(node, field, None), str):
                    words.add(word)
    return imports, words


def changes(old: Path, new: Path) -> Iterator[str]:
    imports, words = _our_uses()
    both = Release(old), Release(new)
    for module, name in sorted(imports):
        before, after = (release.describe(module, name) for release in both)
        if before and not after:
            yield f"{module}.{name}: gone"
            continue
        for key, signature in before.items():
            if key != name and key.rpartition(".")[2] not in words:
                continue
            if key not in after:
                yield f"{module}.{key}: gone"
            elif after[key] != signature:
                edits = [f"-{part}" for part in signature if part not in after[key]]
                edits += [f"+{part}" for part in after[key] if part not in signature]
                yield f"{module}.{key}: {' '.join(edits) or 'parameters reordered'}"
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
