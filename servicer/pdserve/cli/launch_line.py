"""Reads a server's command line and its `--config` file, in the forms that `vllm serve` takes."""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pdserve.runtime import text
from pdserve_engine.errors import SetupError

# vLLM's names for flags of ours.
RENAMED = {"--shutdown-timeout": "--grace", "--uvicorn-log-level": "--log-level"}

# These flags take a whole list as one word, in JSON or with commas.
_JSON_LISTS = ("allowed-origins", "allowed-methods", "allowed-headers")
_COMMA_LIST = "disable-access-log-for-endpoints"
# These settings keep callers out, so treating an empty one as unset would leave a server open.
_GUARDS = ("api-key-file", "tls-client-ca")

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)([.=].*|\+?)", re.DOTALL)


@dataclass(frozen=True)
class Setting:
    """A flag with its values, as words of a command line."""

    flag: str
    words: tuple[str, ...]

    @property
    def values(self) -> list[str]:
        _, joined, value = self.words[0].partition("=")
        return [value] * bool(joined) + [*self.words[1:]]


@dataclass(frozen=True)
class Source:
    """Where a server's parsed flags came from."""

    files: Sequence[Path]
    parse_again: Callable[[], argparse.Namespace]
    flag_of: Callable[[str], str]
    """Gives the flag of a parsed value's name."""
    overridden: Set[Setting]
    """The files' settings that the command line replaces."""


def settings(line: Iterable[str]) -> list[Setting]:
    """Groups a command line by flag, each under our name with dashes. Words before any flag get the flag ""."""
    found: list[Setting] = []
    for word in line:
        if match := _FLAG.fullmatch(word):
            flag = match[1].replace("_", "-") if word.startswith("--") else match[1]
            flag = RENAMED.get(flag, flag)
            found.append(Setting(flag, (flag + match[2],)))
        else:
            last = found.pop() if found else Setting("", ())
            found.append(Setting(last.flag, (*last.words, word)))
    return found


def words(chosen: Iterable[Setting]) -> list[str]:
    return [word for setting in chosen for word in setting.words]


def files(line: Sequence[str]) -> list[Path]:
    return [Path(setting.values[0]) for setting in settings(line) if setting.flag == "--config"]


def _stored(line: Sequence[str]) -> Iterator[tuple[Setting, bool]]:
    """Each setting in the `--config` files, and whether the same flag on the command line overrides it."""
    named = {setting.flag for setting in settings(line) if "." not in setting.words[0].partition("=")[0]}
    return ((each, each.flag in named) for file in files(line) for each in settings(_from_file(file)))


def overridden(line: Sequence[str]) -> set[Setting]:
    return {each for each, is_overridden in _stored(line) if is_overridden}


def read(line: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the model, or "", and the flags."""
    typed = settings(line)
    configs = [setting.values for setting in typed if setting.flag == "--config"]
    if [] in configs:
        raise SetupError("--config needs a YAML file")
    stored = [each for each, is_overridden in _stored(line) if not is_overridden]
    # A bare model comes first or after --config's file. Elsewhere it could not be told from a flag's value.
    models = words(each for each in typed if each.flag == "") + [word for file in configs for word in file[1:]]
    models += [value for each in typed if each.flag == "--model" for value in each.values]
    models = models or [value for each in stored if each.flag == "--model" for value in each.values]
    if len(set(models)) > 1:
        raise SetupError(f"give one model, not {text.line(' and '.join(models))}")
    flags = words(each for each in (*stored, *typed) if each.flag not in ("", "--config", "--model"))
    return next(iter(models), ""), flags


def _load_yaml(path: Path) -> tuple[Any, list[str]]:
    """Returns the file's content, and its top-level keys as they are written, with any repeats."""
    try:
        root = yaml.compose(text.read(path), yaml.SafeLoader)
        # Building the content rewrites the tree where it merges mappings, so the keys are listed first.
        written = [key.value for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
        return root and yaml.constructor.SafeConstructor().construct_document(root), written
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's message is not shown, because it quotes the line, which may hold an API key.
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}, column {mark.column + 1}," if mark else "it"
        raise SetupError(f"cannot read {path}: {where} is not valid YAML") from None


def _from_file(path: Path) -> list[str]:
    content, written = _load_yaml(path)
    if not isinstance(content, dict) or not content:
        raise SetupError(f"cannot read {path}: it has to hold settings, such as `port: 8000`, one to a line")
    for key in content:
        if not re.fullmatch(r"(--)?[A-Za-z][\w.+-]*", str(key), re.ASCII):
            raise SetupError(f"cannot read {path}: {str(key).split(' ')[0][:60]!r} is not the name of a flag")
    if content.keys() & {"config", "--config"}:
        raise SetupError(f"cannot read {path}: it cannot name another file; give --config once for each")
    # The flags that name workers may be repeated, but YAML keeps only the last of a repeated key.
    if role := next((role for role in ("prefill", "decode", "encode", "worker") if written.count(role) > 1), None):
        raise SetupError(f"cannot read {path}: {role} is there twice; write `{role}: [HOST:PORT, HOST:PORT]`")
    return [word for key, value in content.items() for word in _as_words(str(key).removeprefix("--"), value)]


def _as_words(name: str, value: Any) -> list[str]:
    dashed = name.replace("_", "-")
    if dashed == "api-key":
        # The = form lets a key start with a dash. A missing key becomes "", which the router refuses.
        keys = value if isinstance(value, list) and value else [value]
        if any(type(key) in (int, float) for key in keys):
            raise SetupError(f"{name}: put quotes around a key that looks like a number, since YAML reads 0123 as 83")
        return [f"--api-key={key if isinstance(key, str) else ''}" for key in keys]
    if dashed in _GUARDS and value in (None, []):
        raise SetupError(f"{name} has no value: give a file, or remove the line to let every caller in")
    if isinstance(value, dict) or ("." in name and not isinstance(value, str)):
        return [f"--{name}={json.dumps(value, default=str)}"]
    if value is True:
        return [f"--{name}"]
    if value is False:
        return [] if name.startswith(("no-", "no_")) else [f"--no-{name}"]
    if value is None or value == []:
        return []
    if isinstance(value, list):
        if dashed == _COMMA_LIST:
            return [f"--{name}={','.join(map(str, value))}"]
        if dashed in _JSON_LISTS and not str(value[0]).startswith("["):
            return [f"--{name}={json.dumps(value, default=str)}"]
        return [
            f"--{name}",
            *(json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in value),
        ]
    return [f"--{name}={value}"]
