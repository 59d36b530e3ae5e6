"""Each message that docs/troubleshooting.md quotes is still one that rowfeed can print.

The page has rowfeed's messages in `text` blocks, one on each line, with example values filled in.
A message may be put together from several strings of the sources. So each string that fits is
struck out of it, and what is left must be too short to be anything but names and values.
"""

import ast
import re

import pytest
from native import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()
MESSAGES = "".join(re.findall(r"^```text\n(.*?)^```", PAGE, re.M | re.S)).splitlines()

RUST_COMMENT_OR_QUOTE_CHARACTER = re.compile(r"^\s*//.*|'\\?\"'", re.M)
RUST_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"', re.S)
RUST_PLACEHOLDER = re.compile(r"\{[\w:?.#$]*\}")
# A shorter string would fit many messages by chance.
FEWEST_CHARACTERS = 16
SYSTEM_ERROR = re.compile(r"[^:]*\(os error \d+\)")
FOUR_WORDS = re.compile(r"\b[A-Za-z']+(?:[ ,;:]+[A-Za-z']+){3}\b")


def rust_templates(source):
    """Each string outside the unit tests, as the pieces of text between its placeholders."""
    code = RUST_COMMENT_OR_QUOTE_CHARACTER.sub("", source.split("#[cfg(test)]\nmod tests {")[0])
    for literal in RUST_STRING.findall(code):
        yield RUST_PLACEHOLDER.split(re.sub(r"\\\n\s*", "", literal))


def python_templates(node):
    """The same for a node of a Python module, without its docstrings."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield [text]
        case ast.JoinedStr(values=parts):
            yield [part.value for part in parts if isinstance(part, ast.Constant)]
        case _:
            for child in ast.iter_child_nodes(node):
                yield from python_templates(child)


@pytest.fixture(scope="module")
def templates():
    found = []
    for path in (ROOT / "src").rglob("*.rs"):
        if "tests" not in str(path.relative_to(ROOT)):
            found += rust_templates(path.read_text())
    for path in (ROOT / "python/rowfeed").rglob("*.py"):
        found += python_templates(ast.parse(path.read_text()))
    return [pieces for pieces in found if sum(map(len, pieces)) >= FEWEST_CHARACTERS]


def positions_of(pieces, message):
    """The positions in the message that the pieces cover, or none unless it has all, in order."""
    positions = []
    end = 0
    for piece in pieces:
        start = message.find(piece, end)
        if start < 0:
            return []
        end = start + len(piece)
        positions += range(start, end)
    return positions


def unknown_words(message, templates):
    """Runs of words in the message that no string of the sources accounts for."""
    message = SYSTEM_ERROR.sub(" ", message)
    left = list(message)
    for pieces in templates:
        for position in positions_of(pieces, message):
            left[position] = "#"
    return FOUR_WORDS.findall("".join(left))


def test_every_quoted_message_is_in_the_sources(templates):
    assert len(MESSAGES) > 40
    unknown = {message: unknown_words(message, templates) for message in MESSAGES}
    assert {message: words for message, words in unknown.items() if words} == {}


def test_a_reworded_message_is_noticed(templates):
    quoted = "ids[2] is 5, a duplicate of ids[0]; each row needs an id of its own"
    assert not unknown_words(quoted, templates)
    assert unknown_words(quoted.replace("a duplicate", "a repeat"), templates)
