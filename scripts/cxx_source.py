"""What a C++ file includes, declares and mentions, read from its tokens without a compiler."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE_FOLDERS = (ROOT, ROOT / "kernels/core/include", ROOT / "client/cpp/include")

_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)
_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | R"(\w*)\(.*?\)\1" | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | \d[\w'.]* | \#(?:\\\n|[^\n])* | (?P<code>\w+ | :: | -> | \S)""",
    re.VERBOSE | re.DOTALL,
)
_MACRO = re.compile(r"^\s*#\s*define\s+(\w+)", re.MULTILINE)
_IMPORT = re.compile(r"\busing (?!enum |namespace )[\w: ]+ (\w+) ;|\bnamespace (\w+) =")
# Words that stand where a declared name could.
_NOT_A_NAME = re.compile(
    r"__\w+__|TEST(_[FP])?|INSTANTIATE_\w+|MATCHER\w*|alignas|auto|bool|const|decltype|enum"
    r"|noexcept|operator|requires|sizeof|static_assert|void"
)

Namespace = tuple[str, ...]
Name = tuple[Namespace, str]


@dataclass
class Source:
    headers: set[Path] = field(default_factory=set)  # Ours.
    system_headers: set[str] = field(default_factory=set)
    namespaces: set[Namespace] = field(default_factory=set)
    # At namespace scope. A namespace is declared, and mentioned, as "name::".
    declared: set[Name] = field(default_factory=set)
    # Those of them that no other file may see: all but functions with external linkage.
    private: set[Name] = field(default_factory=set)
    # Those that using-declarations bring, and what each stands for.
    imported: dict[Name, str] = field(default_factory=dict)
    mentioned: set[str] = field(default_factory=set)
    has_using_directive: bool = False
    # A using-declaration or a namespace alias whose name does not come again.
    has_unused_import: bool = False


def _skip(tokens: list[str], start: int, opening: str, closing: str) -> int:
    """The index after the bracket that closes the one at `start`."""
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at] == opening) - (tokens[at] == closing)
        if depth == 0:
            return at + 1
    return len(tokens)


def _statements(tokens: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Each statement at namespace scope, less what its brackets hold, with its namespaces.

    An unnamed namespace is the empty string.
    """
    scopes: list[list[str]] = []
    words: list[str] = []
    at = 0
    while at < len(tokens):
        token, start = tokens[at], at
        at += 1
        if token == "{" and (words[:1] == ["namespace"] or words == ["extern"]):
            scopes.append([word for word in words[1:] if word != "::"] or [""])
            words = ["namespace"]
        elif token == "}":
            del scopes[-1:]
            continue
        elif token == "<" and words[-1:] == ["template"]:
            at = _skip(tokens, start, "<", ">")
            continue
        else:
            words.append(token)
            if token in "([{":
                at = _skip(tokens, start, token, ")]}"["([{".index(token)])
            if token == "{" and words[0] == "enum" and "class" not in words:
                members = (tokens[i] for i in range(start, at - 1) if tokens[i - 1] in "{,")
                words[:0] = (word for member in members for word in (member, ","))
        if token in "{;":
            yield [name for scope in scopes for name in scope], words
            words = []


def _names(words: list[str]) -> Iterator[tuple[str, bool]]:
    """What a statement declares, and whether each is a function."""
    words = [word for word in words if word != "final"]
    angles = 0
    for before, word, after in zip(["", *words], words, words[1:], strict=False):
        angles += (word == "<") - (word == ">")
        if angles == 0 and word in "=:":
            return
        if angles or after not in "(={[;:," or not word.isidentifier():
            continue
        if not _NOT_A_NAME.fullmatch(word):
            if before != "::":
                yield word + "::" * (before == "namespace"), after == "("
            if after == "(":
                return


def _declare(source: Source, scopes: list[str], words: list[str]) -> None:
    namespace = tuple(filter(None, scopes))
    source.namespaces.add(namespace)
    source.declared.update((namespace[:i], name + "::") for i, name in enumerate(namespace))
    if words[:2] == ["using", "namespace"]:
        source.has_using_directive = True
    elif words[0] == "using" and "=" not in words:
        source.declared.add((namespace, words[-2]))
        source.imported[namespace, words[-2]] = "".join(words[1:-1]).removeprefix("::")
    else:
        for name, is_function in _names(words):
            source.declared.add((namespace, name))
            if not is_function or "" in scopes or "static" in words:
                source.private.add((namespace, name))


@cache
def read(path: Path) -> Source:
    text = path.read_text()
    source = Source()
    for name in _INCLUDE.findall(text):
        found = [folder / name for folder in (path.parent, *INCLUDE_FOLDERS)]
        if header := next(filter(Path.is_file, found), None):
            source.headers.add(header.resolve())
        else:
            source.system_headers.add(name)
    tokens = [match["code"] for match in _TOKEN.finditer(text) if match["code"]]
    for scopes, words in _statements(tokens):
        _declare(source, scopes, words)
    for before, word, after in zip(["", *tokens], tokens, tokens[1:], strict=False):
        if before not in (".", "->"):
            source.mentioned.update((word, word + after) if after == "::" else (word,))
    source.private.update(((), macro) for macro in _MACRO.findall(text))
    source.declared |= source.private
    code = " ".join(tokens)
    source.has_unused_import = any(
        not re.search(rf"(?<!:: )\b{match[1] or match[2]}\b", code[match.end() :])
        for match in _IMPORT.finditer(code)
    )
    return source


@cache
def reached(path: Path) -> frozenset[Path]:
    """Our headers that the file includes, directly or not."""
    seen: set[Path] = set()
    waiting = [path]
    while waiting:
        new = read(waiting.pop()).headers - seen
        seen |= new
        waiting.extend(new)
    return frozenset(seen)
