"""Lists the public interface as it is now, in the notation of record.py."""

import dataclasses
import dis
import functools
import importlib
import inspect
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import kernelserve
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from record import Interface, gather
from support import ROOT, Server, command

Entries = Iterator[tuple[str, list[str]]]

PLUGIN_HEADER = ROOT / "kernels/core/include/kernelserve/plugin.h"
# Only the package makes these, so their constructors are private.
NOT_CONSTRUCTED = {"AsyncClient", "AsyncResidentTensor", "ResidentTensor"}


def _type_of(field: Any) -> str:
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return str(field.type_name.rpartition(".")[2] or scalar)


def _field(message: Any, field: Any) -> str:
    kind = _type_of(field)
    maps = {entry.name: entry for entry in message.nested_type if entry.options.map_entry}
    if kind in maps:
        kind = f"map<{','.join(map(_type_of, maps[kind].field))}>"
    elif field.label == field.LABEL_REPEATED:
        kind += "[]"
    elif field.proto3_optional:
        kind += "?"
    elif field.HasField("oneof_index"):
        kind += f"@{message.oneof_decl[field.oneof_index].name}"
    return f"{field.name}={field.number}:{kind}"


def _declarations(scope: str, messages: Any, enums: Any) -> Entries:
    for enum in enums:
        yield f"enum {scope}.{enum.name}", [f"{value.name}={value.number}" for value in enum.value]
    for message in messages:
        if not message.options.map_entry:
            name = f"{scope}.{message.name}"
            yield f"message {name}", [_field(message, field) for field in message.field]
            yield from _declarations(name, message.nested_type, message.enum_type)


def protocol() -> Entries:
    """From the Python package's descriptors, which its own tests hold equal to proto/."""
    data = files("kernelserve").joinpath("protocol.binpb").read_bytes()
    for file in FileDescriptorSet.FromString(data).file:
        yield from _declarations(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                takes = "stream:" * rpc.client_streaming + rpc.input_type.rpartition(".")[2]
                gives = "stream:" * rpc.server_streaming + rpc.output_type.rpartition(".")[2]
                yield f"rpc {file.package}.{service.name}.{rpc.name}", [f"{takes}->{gives}"]


def operators(schemas: dict[str, dict[str, Any]]) -> Entries:
    for op, schema in schemas.items():
        subject = f"op {op}"
        for entry in schema["inputs"]:
            yield subject, [entry["name"] + ("=None" if entry["is_optional"] else "!")]
            access = "changed" if entry["in_place"] else "read"
            yield f"{subject} input {entry['name']}", [access, *entry["dtypes"]]
        for entry in schema["attrs"]:
            # A schema has no field for this.
            is_required = "Required" in entry["doc"]
            yield (
                subject,
                [entry["name"] + ("!" if is_required else f"={entry['default_value']!r}")],
            )
            choices = entry["choices"] or ["any"]
            yield f"{subject} attr {entry['name']}", [f"type={entry['type']}", *choices]
        # One fact, since callers count on the number and the order of the default outputs.
        usual = ",".join(entry["name"] for entry in schema["outputs"] if not entry["on_request"])
        extra = [entry["name"] for entry in schema["outputs"] if entry["on_request"]]
        yield subject, [f"->({usual})", *(f"->{name}" for name in extra)]


def _help(*arguments: str) -> str:
    done = command(*arguments, "--help")
    assert done.returncode == 0, done.stderr
    return str(done.stdout)


def _flags(subject: str, text: str) -> Entries:
    yield subject, []
    positionals = re.findall(r"^  ([A-Z]+)(?: (REQUIRED|\.\.\.))?  ", text, re.M)
    for index, (_, mark) in enumerate(positionals):
        yield subject, [f"argument{index}" + {"REQUIRED": "!", "...": "=[]", "": "=None"}[mark]]
    flags = r"^  (?:(-\w), ?)?(--[\w-]+)(?: (\S+))?(.*(?:\n {8}.*)?)"
    for short, name, value, rest in re.findall(flags, text, re.M):
        kind, _, default = value.partition("=")
        facts = ["value" if kind else "switch", *short.split()]
        if "|" in kind:
            facts += kind.split("|")
        # A server's limits and thread counts may be tuned.
        is_limit = subject == "command serve" and kind in ("N", "SIZE", "SECONDS")
        if default and kind != "NAME" and not is_limit:
            facts.append(f"default={default}")
        if "may be repeated" in rest:
            facts.append("repeated")
        if "REQUIRED" in rest:
            yield subject, [f"{name}!"]
        if name != "--help":
            yield f"{subject} {name}", facts


def commands() -> Entries:
    text = _help()
    yield from _flags("command", text)
    for name in re.findall(r"^  ([a-z][\w-]*)  ", text, re.M):
        yield from _flags(f"command {name}", _help(name))


def metrics(scrape: str) -> Entries:
    """A card's are absent from the scrape. tests/deploy holds the manual to what a card exports."""
    kinds = dict(re.findall(r"^# TYPE (\w+) (\w+)$", scrape, re.M))
    manual = (ROOT / "docs/metrics.md").read_text()
    for names, kind in re.findall(r"^\| (`gpu_.*?`) \| (\w+) \|", manual, re.M):
        kinds |= {f"kernelserve_{name}": kind for name in re.findall(r"\w+", names)}
    for name, kind in kinds.items():
        series = "".join(re.findall(rf"^{name}(?:_count)?(\{{.*\}}) ", scrape, re.M))
        yield f"metric {name}", [f"type={kind}", *re.findall(r'[{,](\w+)="', series)]


def parameters(function: Callable[..., object]) -> list[str]:
    positions, names = list[str](), []
    for name, parameter in inspect.signature(function).parameters.items():
        kind, default = parameter.kind, parameter.default
        if name == "self":
            continue
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            names.append("*" if kind is parameter.VAR_POSITIONAL else "**")
            continue
        if kind is not parameter.KEYWORD_ONLY:
            positions.append(f"{len(positions)}:{name}")
        shown = "function" if callable(default) else repr(default)
        prefix = "/" if kind is parameter.POSITIONAL_ONLY else ""
        names.append(prefix + name + ("!" if default is parameter.empty else f"={shown}"))
    return ["async" if inspect.iscoroutinefunction(function) else "def", *positions, *names]


def _class(subject: str, kind: type) -> Entries:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kernelserve")]
    bases = [
        base.__name__
        for base in kind.__mro__[1:]
        if base.__name__ in kernelserve.__all__ or issubclass(base, Exception)
    ]
    yield subject, ["class", *(f"is:{base}" for base in bases)]
    is_data = dataclasses.is_dataclass(kind)
    for base in ours:
        names = [*inspect.get_annotations(base), *vars(base)]
        if inspect.isfunction(constructor := vars(base).get("__init__")) and not is_data:
            code = dis.get_instructions(constructor)
            names += [step.argval for step in code if step.opname == "STORE_ATTR"]
            if base is kind and kind.__name__ not in NOT_CONSTRUCTED:
                yield f"{subject}()", parameters(constructor)
        for name in names:
            member = getattr(kind, name, None)
            if name.startswith("_"):
                if re.fullmatch(r"__(a?enter|array|dlpack|getitem|iter|len)__", name):
                    yield subject, [name]
            elif inspect.isroutine(member):
                yield f"{subject}.{name}", parameters(member)
            else:
                yield subject, [f"{name}={member!r}" if isinstance(member, str) else name]
    if issubclass(kind, tuple):
        yield subject, [f"({','.join(inspect.get_annotations(kind))})"]


def python() -> Entries:
    """Only signatures are read, so PyTorch is stood in for."""
    torch = mock.MagicMock(Tensor=type("Tensor", (), {}), float32="torch.float32")
    torch.nn.Module = torch.autograd.Function = object
    source = "".join(path.read_text() for path in Path(kernelserve.__file__).parent.rglob("*.py"))
    imported = re.findall(r"^(?:from|import) (torch[\w.]*)", source, re.M)
    stand_ins = {name: functools.reduce(getattr, name.split(".")[1:], torch) for name in imported}
    with mock.patch.dict(sys.modules, stand_ins):
        modules = [kernelserve, importlib.import_module("kernelserve.torch")]
        for module in modules:
            for name in module.__all__:
                subject, value = f"python {module.__name__}.{name}", getattr(module, name)
                if inspect.ismodule(value):
                    modules.append(value)
                    yield subject, ["module"]
                elif inspect.isclass(value):
                    yield from _class(subject, value)
                else:
                    yield subject, parameters(value) if callable(value) else []


def _without_names(declaration: str) -> str:
    """`int (*plan)(const KsCall* call)` becomes `int(*)(const:KsCall*)`."""
    bare = re.sub(r"(?<=[\s*])\w+(?=\s*(?:[,)\[]|$))", "", declaration.strip())
    return "".join(re.sub(r"const (\w+)", r"const:\1", bare).split())


def plugin(folder: Path, header: Path = PLUGIN_HEADER) -> Entries:
    """The compiler gives the constants' values and the fields' offsets."""
    text = re.sub(r"//.*|__attribute__\(\(.*?\)\) ", "", header.read_text())
    numbers = {}
    for name, is_function in re.findall(r"^#define (KS_\w+)(\(?)", text, re.M):
        yield f"plugin {name}", []
        if not is_function:
            numbers[f"{name}: value"] = name
    for result, name, arguments in re.findall(r"^(\w[\w *]*) (K\w+)(\([^)]*\))", text, re.M):
        result = result.removeprefix("static inline ")
        yield f"plugin {name}", [_without_names(result + arguments)]
    for body, struct in re.findall(r"typedef struct \w+ \{(.*?)\} (\w+);", text, re.S):
        for declaration in body.split(";")[:-1]:
            field = re.findall(r"(\w+)(?:\)\(|\[|$)", declaration)[0]
            yield f"plugin {struct}.{field}", [_without_names(declaration)]
            numbers[f"{struct}.{field}: offset"] = f"offsetof({struct}, {field})"
    prints = "".join(f'printf("{key}=%ld\\n", (long)({value}));' for key, value in numbers.items())
    source = f'#include "{header}"\nint main(void) {{ {prints} }}'
    subprocess.run(["cc", "-xc", "-", "-o", folder / "layout"], input=source, text=True, check=True)
    for line in subprocess.check_output([folder / "layout"], text=True).splitlines():
        name, fact = line.split(": ")
        yield f"plugin {name}", [fact]


def current(folder: Path) -> Interface:
    with Server(folder, "--device=cpu") as server, kernelserve.connect(server.address) as client:
        x = client.zeros(1)
        client.run("add", {"a": x, "b": x})  # A series appears with its first event.
        schemas, scrape = client.ops(), server.get("/metrics")[1]
    served = [*operators(schemas), *metrics(scrape)]
    return gather([*protocol(), *served, *commands(), *python(), *plugin(folder)])
