"""The public declarations of the headers in include/, each with its comment.

cxxheaderparser finds the declarations and their lines. A declaration's comment is the one directly
above it, in any style, or the one at the end of a field's line. An overload that has no comment
shares that of the one before it, and so do macros on consecutive lines.
"""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

from cxxheaderparser.parser import CxxParser
from cxxheaderparser.types import Function, Method
from cxxheaderparser.visitor import NullVisitor
from pages import ROOT, warn

# Names that a header must declare for its own use. In C++ they are in a namespace `detail`.
INTERNAL = re.compile(
    r"rowfeed_(mpi_\w+|shaped_arrays?|api_find_all)"
    r"|ROWFEED_(\w*H|\w+_HPP|MPI_(DATA|GAVE_UP)|FOR_EACH_\w+|MAKE_DTYPE|ARRAY_ON)"
)


@dataclasses.dataclass
class Declaration:
    """One entry of the reference."""

    kind: str  # the name of Sphinx's directive, such as "function"
    name: str
    signatures: list[str]
    comment: str
    line: int
    namespace: str = ""
    bases: list[str] = dataclasses.field(default_factory=list)
    members: list["Declaration"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Header:
    path: Path
    comment: str  # the one that opens the file
    declarations: list[Declaration]


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("//", "/*", "* ", "*/")) or line.strip() == "*"


def _comment_text(lines: list[str]) -> str:
    texts = [re.sub(r"^\s*(/{2,}|/\*+|\*(?!/)) ?|\s*\*/\s*$", "", line) for line in lines]
    return "\n".join(text for text in texts if not text.startswith("NOLINT")).strip()


def _comment_above(lines: list[str], index: int) -> str:
    first = index
    while first > 0 and _is_comment(lines[first - 1]):
        first -= 1
    return _comment_text(lines[first:index])


def _head(code: str, ends: tuple[str, ...]) -> str:
    """The code on one line, up to the first of `ends` that is outside brackets."""
    depth = 0
    for index, letter in enumerate(code):
        if depth == 0 and code.startswith(ends, index):
            return " ".join(code[:index].split())
        depth += (letter == "(") - (letter == ")")
    raise ValueError(f"a declaration has no end: {code[:80]}")


def _name(qualified: Any) -> str:
    return str(qualified.segments[-1].format())


class _Collector(NullVisitor):
    """Hears from the parser of each declaration, in the order of the file."""

    def __init__(self, lines: list[str], code: list[str]) -> None:
        self.lines = lines
        self.code = code
        self.namespaces: list[str] = []
        self.scopes: list[list[Declaration]] = [[]]  # the file's, then those of the open classes

    def _start(self, state: Any) -> int:
        """The index of the declaration's first line. The parser may be further on."""
        index: int = state.location.lineno - 1
        while re.search(r"[^;{}:\s]\s*$", self.code[index - 1]):
            index -= 1
        return index

    def _source(self, state: Any, *ends: str) -> str:
        head = _head("\n".join(self.code[self._start(state) :]), ends)
        return re.sub(r"\b(static )?inline ", "", head)

    def _add(self, state: Any, kind: str, name: str, signature: str, access: Any) -> Declaration:
        start = self._start(state)
        comment = _comment_above(self.lines, start)
        if not comment and kind in ("member", "enumerator"):
            comment = self.lines[start].partition("//")[2].strip()
        signature = re.sub(r"\bstruct (?=rowfeed_)", "", signature)
        found = Declaration(kind, name, [signature], comment, start + 1, "::".join(self.namespaces))
        if access not in (None, "public") or INTERNAL.fullmatch(name):
            return found
        scope = self.scopes[-1]
        if not comment and kind == "function" and scope and scope[-1].name == name:
            scope[-1].signatures.append(signature)
        else:
            scope.append(found)
        return found

    def on_namespace_start(self, state: Any) -> None:
        self.namespaces.append("::".join(state.namespace.names))

    def on_namespace_end(self, state: Any) -> None:
        self.namespaces.pop()

    def on_class_start(self, state: Any) -> None:
        declared = state.class_decl
        name = _name(declared.typename)
        found = self._add(state, declared.typename.classkey, name, name, declared.access)
        found.bases = [base.typename.format() for base in declared.bases]
        self.scopes.append(found.members)

    def on_class_end(self, state: Any) -> None:
        self.scopes.pop()

    def on_function(self, state: Any, fn: Function) -> None:
        self._add(state, "function", _name(fn.name), self._source(state, "{", ";"), None)

    def on_class_method(self, state: Any, method: Method) -> None:
        if not (method.destructor or method.default or method.deleted):
            signature = self._source(state, "{", ";", " : ")
            self._add(state, "function", _name(method.name), signature, method.access)

    def on_class_field(self, state: Any, f: Any) -> None:
        signature = f.type.format_decl(f.name)
        # Such a member stands for the field of its name in a C struct, which is documented there.
        if not re.match(r"detail::\w+Option ", signature):
            self._add(state, "member", f.name, signature, f.access)

    def on_variable(self, state: Any, v: Any) -> None:
        self._add(state, "var", _name(v.name), v.type.format_decl(_name(v.name)), None)

    def on_using_alias(self, state: Any, using: Any) -> None:
        signature = self._source(state, ";").replace("using ", "")
        self._add(state, "type", using.alias, signature, using.access)

    def on_typedef(self, state: Any, typedef: Any) -> None:
        scope = self.scopes[-1]
        if INTERNAL.fullmatch(typedef.name) or (scope and scope[-1].name == typedef.name):
            return  # the end of `typedef struct name {...} name;`
        is_opaque = typedef.type.format() == f"struct {typedef.name}"
        signature = typedef.name if is_opaque else typedef.type.format_decl(typedef.name)
        self._add(state, "type", typedef.name, signature, typedef.access)

    def on_enum(self, state: Any, enum: Any) -> None:
        if not all(INTERNAL.fullmatch(value.name) for value in enum.values):
            name = _name(enum.typename)
            found = self._add(state, "enum", name, name, enum.access)
            found.comment += "\n\n" + ", ".join(f"`{value.name}`" for value in enum.values)


def _macros(lines: list[str]) -> list[Declaration]:
    macros: list[Declaration] = []
    for index, line in enumerate(lines):
        found = re.match(r"#define (\w+)(\(.*?\))? *(.*)", line)
        if not found or INTERNAL.fullmatch(found[1]) or f"#undef {found[1]}" in lines:
            continue
        signature = found[1] + (found[2] or "")
        if lines[index - 1].startswith("#define") and macros:
            macros[-1].signatures.append(signature)
            continue
        has_default = lines[index - 1] == f"#ifndef {found[1]}"
        comment = _comment_above(lines, index - has_default)
        if comment and re.fullmatch(r"-?\d+", found[3]):
            comment += f" Its value is {found[3]}."
        macros.append(Declaration("macro", found[1], [signature], comment, index + 1))
    return macros


def _plain_code(text: str) -> str:
    """The header without comments or macros. Every line keeps its number."""
    unwanted = [
        r"//[^\n]*|/\*.*?\*/",
        r"^#(?:[^\n]*\\\n)*[^\n]*",
        r"^ *ROWFEED_FOR_EACH_\w+\(\w+\)|ROWFEED_HIDDEN ",
        r"(?<=\)) try(?= \{)|(?<=^\}) catch .*?^\}",  # the parser lacks function try blocks
    ]
    for pattern in unwanted:
        text = re.sub(pattern, lambda found: "\n" * found[0].count("\n"), text, flags=re.M | re.S)
    return text


def _read(path: Path) -> Header:
    text = path.read_text()
    lines = text.splitlines()
    code = _plain_code(text)
    collector = _Collector(lines, code.splitlines())
    CxxParser(str(path), code, collector).parse()
    guard = next(index for index, line in enumerate(lines) if not _is_comment(line))
    return Header(path, _comment_text(lines[:guard]), collector.scopes[0] + _macros(lines))


@functools.cache
def all_headers() -> list[Header]:
    return [_read(path) for path in sorted((ROOT / "include").rglob("*.h*"))]


def require_comments(header: Header, declaration: Declaration, within: str = "") -> None:
    """Warns if the declaration, or any of its members, has no comment."""
    name = within + declaration.name
    if not declaration.comment.strip():
        warn(f"{name} is public, but has no comment", header.path, declaration.line)
    for member in declaration.members:
        require_comments(header, member, f"{name}::")
