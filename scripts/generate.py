"""Writes the stubs and the two reference pages. With --check, fails if what is committed differs."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2

from pdserve.cli.main import COMMANDS, command_parser
from pdserve.contract.errors import RULES

ROOT = Path(__file__).parent.parent
_MARK = "<!-- `make docs` writes the rest of this page. -->"
# The numbers of these fields in descriptor.proto, which make up the path to a comment.
_MESSAGES, _ENUMS, _SERVICES, _MEMBERS, _ONEOFS = 4, 5, 6, 2, 8


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _link(type_name: str) -> str:
    name = type_name.rpartition(".")[2]
    return f"[{name}](#{name.lower()})"


class _ProtoFile:
    def __init__(self, file: descriptor_pb2.FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(at.path): " ".join(at.leading_comments.split()) for at in file.source_code_info.location
        }

    def _comment(self, name: str, *path: int) -> str:
        return self._comments.get(path) or sys.exit(f"{self._file.name}: {name} has no comment")

    def services(self) -> Iterator[str]:
        for i, service in enumerate(self._file.service):
            rows = [
                [
                    f"`{call.name}`",
                    "stream " * call.client_streaming + _link(call.input_type),
                    "stream " * call.server_streaming + _link(call.output_type),
                    self._comment(call.name, _SERVICES, i, _MEMBERS, j),
                ]
                for j, call in enumerate(service.method)
            ]
            yield from self._section(service.name, (_SERVICES, i), ("Call", "Takes", "Returns", ""), rows)

    def types(self) -> Iterator[str]:
        for i, message in enumerate(self._file.message_type):
            rows = [
                [f"`{field.name}`", self._type(message, field), self._comment(field.name, _MESSAGES, i, _MEMBERS, j)]
                for j, field in enumerate(message.field)
            ]
            yield from self._section(message.name, (_MESSAGES, i), ("Field", "Type", ""), rows)
            for j, oneof in enumerate(message.oneof_decl):
                if not oneof.name.startswith("_"):
                    yield f"`{oneof.name}`: {self._comment(oneof.name, _MESSAGES, i, _ONEOFS, j)}"
        for i, enum in enumerate(self._file.enum_type):
            rows = [[f"`{v.name}`", self._comment(v.name, _ENUMS, i, _MEMBERS, j)] for j, v in enumerate(enum.value)]
            yield from self._section(enum.name, (_ENUMS, i), ("Value", ""), rows)

    def _section(self, name: str, path: tuple[int, int], head: Sequence[str], rows: list[list[str]]) -> Iterator[str]:
        yield f"### {name}\n\n{self._comment(name, *path)}"
        if rows:
            yield _table(head, rows)

    def _type(self, message: Any, field: Any) -> str:
        for entry in message.nested_type:
            if field.type_name.endswith(f".{entry.name}"):
                return "map of " + " to ".join(self._type(entry, part) for part in entry.field)
        name = _link(field.type_name) if field.type_name else field.Type.Name(field.type)[len("TYPE_") :].lower()
        if field.proto3_optional:
            return f"optional {name}"
        if field.HasField("oneof_index"):
            return f"{name}, in `{message.oneof_decl[field.oneof_index].name}`"
        return f"repeated {name}" if field.label == field.LABEL_REPEATED else name


def _grpc_reference(descriptors: bytes) -> str:
    files = [_ProtoFile(file) for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file]
    rules = [[f"`{kind.label}`", rule.code.name, str(rule.http_status)] for kind, rule in RULES.items()]
    parts = ["## Statuses", _table(("[Kind](#errorkind)", "gRPC", "HTTP"), rules)]
    parts += ["## Services", *(text for file in files for text in file.services())]
    return "\n\n".join([*parts, "## Types", *(text for file in files for text in file.types())])


def _flag_row(action: argparse.Action) -> list[str]:
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    names = [name for name in action.option_strings[:-1] if not name.startswith("--")] + [*action.option_strings[-1:]]
    usage = f"{', '.join(names)} {f'[{value}]' if names and action.nargs == '?' else value}".strip()
    return [f"`{usage}`", (action.help or sys.exit(f"{usage} has no help")) % vars(action)]


def _flag_reference() -> str:
    parts = []
    for command in COMMANDS:
        parser = command_parser(command)
        rows = [
            _flag_row(action)
            for action in parser._actions
            if action.dest != "help" and action.help != argparse.SUPPRESS
        ]
        parts += [f"## pdserve {command}", str(parser.description), _table(("Flag", ""), rows)]
    return "\n\n".join(parts)


def _page(name: str, generated: str) -> tuple[Path, str]:
    path = ROOT / "docs" / name
    return path, f"{path.read_text().partition(_MARK)[0]}{_MARK}\n\n{generated}\n"


def _from_contract() -> dict[Path, str]:
    source = ROOT / "proto"
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [f"--{kind}_out={scratch}" for kind in ("python", "pyi", "grpc_python")]
        outputs += [f"--descriptor_set_out={scratch}/set", "--include_source_info"]
        protos = sorted(source.rglob("*.proto"))
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{source}", *outputs, *protos], check=True)
        stubs = [path for path in Path(scratch).rglob("*") if re.search(r"_pb2.*\.pyi?$", path.name)]
        files = {source / path.relative_to(scratch): path.read_text() for path in stubs}
        reference = _grpc_reference(Path(scratch, "set").read_bytes())
    return files | dict([_page("grpc-reference.md", reference)])


def _update(wanted: dict[Path, str], check: bool) -> None:
    stale = {path: text for path, text in wanted.items() if not path.exists() or path.read_text() != text}
    if check and stale:
        sys.exit(f"run `make proto`; out of date: {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path, text in stale.items():
        path.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    _update(_from_contract(), check)
    _update(dict([_page("flags.md", _flag_reference())]), check)


if __name__ == "__main__":
    main()
