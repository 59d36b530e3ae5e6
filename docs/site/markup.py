"""Comments and docstrings as reStructuredText, which is Sphinx's markup.

They are plain text, in paragraphs. A paragraph may be a list with dashes, or indented code. Words
in backticks are code, and a name that has an entry in the reference becomes a link to it.
"""

import re
import textwrap
from collections.abc import Callable, Iterable

# The markup for a name or for some code.
Link = Callable[[str], str]

_CODE = re.compile(r"`([^`]+)`|\b((?:rowfeed|ROWFEED)_\w+(?:\.h(?:pp)?\b)?)")


def literal(code: str) -> str:
    return f"``{code}``"


def heading(title: str, underline: str) -> str:
    return f"{title}\n{underline * len(title)}\n\n"


def indented(text: str) -> str:
    return textwrap.indent(text, "   ")


def table(columns: list[str], rows: Iterable[list[str]]) -> str:
    text = ".. list-table::\n   :header-rows: 1\n\n"
    for row in [columns, *rows]:
        text += "   * - " + "\n     - ".join(" ".join(cell.split()) for cell in row) + "\n"
    return text + "\n"


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)\s", text.strip(), maxsplit=1)[0]


def _escaped(text: str) -> str:
    return re.sub(r"([\\*|_`])", r"\\\1", text)


def _sentences(text: str, link: Link) -> str:
    parts = []
    end = 0
    for found in _CODE.finditer(text):
        parts.append(_escaped(text[end : found.start()]))
        # An escaped space shows as nothing, and lets markup touch any other character.
        parts.append("\\ " + link(" ".join((found[1] or found[2]).split())) + "\\ ")
        end = found.end()
    parts.append(_escaped(text[end:]))
    return re.sub(r"\\ (?=\s|\Z)", "", "".join(parts))


def prose(text: str, link: Link, language: str) -> str:
    """The markup for a comment, whose code is in that language."""
    paragraphs = []
    for paragraph in re.split(r"\n\s*\n", text.strip("\n")):
        if paragraph.startswith(" "):
            code = indented(textwrap.dedent(paragraph))
            paragraphs.append(f".. code-block:: {language}\n\n{code}")
        else:
            # A list may follow its opening sentence without an empty line.
            paragraphs.append(_sentences(paragraph.replace("\n- ", "\n\n- "), link))
    return "\n\n".join(paragraphs) + "\n\n"
