"""The C reference: a page for each object of rowfeed.h, and one for each other header.

A function is named `rowfeed_<object>_<verb>`, so a name tells the page. `entry` also serves the C++
reference, whose comments name C functions.
"""

import functools
import re

from headers import INTERNAL, Declaration, Header, all_headers, require_comments
from markup import first_sentence, heading, indented, literal, prose, table
from pages import append, menu, warn, write
from sphinx.application import Sphinx

GENERAL = "general"
CONSTANTS = "constants"
SECTIONS = {"Functions": ("function",), "Types": ("type", "struct", "enum"), "Macros": ("macro",)}


def _declarations(header: Header) -> list[Declaration]:
    is_c = header.path.suffix == ".h"
    return [one for one in header.declarations if is_c and not one.namespace]


@functools.cache
def c_names() -> list[str]:
    names = []
    for header in all_headers():
        for one in _declarations(header):
            is_macro = one.kind == "macro"
            names += [text.partition("(")[0] for text in one.signatures] if is_macro else [one.name]
    return names


def comment_markup(text: str, header: Header, line: int = 1) -> str:
    """A comment, with a link for each C name in it. A function or a type must exist."""

    def link(code: str) -> str:
        if not re.fullmatch(r"(rowfeed|ROWFEED)_\w+", code) or INTERNAL.fullmatch(code):
            return literal(code)
        # "A ROWFEED_STORAGE_ value" leads to the first of those.
        is_prefix = code.endswith("_")
        for name in c_names():
            if name == code or (is_prefix and name.startswith(code)):
                return f":c:type:`{code} <{name}>`"
        if code.islower():  # otherwise it may be an environment variable
            message = f"broken link: a comment names {code}, which no header declares"
            warn(message, header.path, line)
        return literal(code)

    return prose(text, link, "cpp")


def entry(domain: str, header: Header, declaration: Declaration) -> str:
    """The markup for a declaration and its members, in Sphinx's domain "c" or "cpp"."""
    directive = f".. {domain}:{declaration.kind}:: "
    signatures = ("\n" + " " * len(directive)).join(declaration.signatures)
    body = comment_markup(declaration.comment, header, declaration.line)
    body += "".join(entry(domain, header, member) for member in declaration.members)
    if declaration.kind == "member":
        signatures += "\n   :no-contents-entry:"
    return f"{directive}{signatures}\n\n{indented(body)}"


def _page_of(declaration: Declaration, objects: list[str], functions: list[Declaration]) -> str:
    """The object that a name has first, such as `sampler` for rowfeed_token_sampler_options."""
    name = declaration.name.removesuffix("_init")
    longest_first = "|".join(sorted(objects, key=len, reverse=True))
    # A macro must start with the object: ROWFEED_ERROR_BAD_INDEX would go with the other errors.
    between = "" if declaration.kind == "macro" else r"(?:\w+?_)??"
    if found := re.match(rf"rowfeed_{between}({longest_first})(?:_|$)", name.lower()):
        return found[1]
    if declaration.kind == "macro":
        return CONSTANTS
    # A struct, such as rowfeed_split_options, goes with the only object that takes or fills it.
    others = [one for one in functions if not one.name.endswith("_init")]
    users = [one for one in others if f"{name} *" in one.signatures[0]]
    pages = {_page_of(user, objects, []) for user in users}
    return pages.pop() if len(pages) == 1 else GENERAL


def _write_page(
    app: Sphinx, page: str, opening: str, header: Header, declarations: list[Declaration]
) -> None:
    text = opening
    for title, kinds in SECTIONS.items():
        entries = [entry("c", header, one) for one in declarations if one.kind in kinds]
        text += heading(title, "-") + "".join(entries) if entries else ""
    write(app, f"docs/reference/c/{page}.rst", text)


def _write_main_header(app: Sphinx, header: Header) -> dict[str, str]:
    """Returns a summary of each page."""
    declarations = _declarations(header)
    functions = [one for one in declarations if one.kind == "function"]
    handles = {
        one.name.removeprefix("rowfeed_"): one
        for one in declarations
        if one.kind == "type" and f"{one.name}_free" in c_names()
    }
    # An object may also have no handle, but options and a verb: rowfeed_duplicates_find.
    names = " ".join(one.name for one in functions)
    with_options = re.findall(r"rowfeed_([a-z]+)_options_init", names)
    with_verbs = re.findall(r"rowfeed_([a-z]+)_(?!options_init)", names)
    objects = [*handles, *sorted(set(with_options) & set(with_verbs) - set(handles))]
    # The pages are in the order of their functions in the header.
    pages: dict[str, list[Declaration]] = {GENERAL: [], CONSTANTS: []}
    pages |= {_page_of(one, objects, functions): [] for one in functions}
    for one in declarations:
        pages.setdefault(_page_of(one, objects, functions), []).append(one)

    summaries = {
        GENERAL: "Arrays, errors, threads, and all else that belongs to no one object.",
        CONSTANTS: "Status codes, dtypes, devices and versions.",
    }
    for page, found in pages.items():
        if handle := handles.get(page):
            summaries[page] = comment_markup(first_sentence(handle.comment), header)
            opening = heading(handle.name, "=") + entry("c", header, handle)
            found.remove(handle)
        else:
            summaries.setdefault(page, comment_markup(f"The calls for {page}.", header))
            opening = heading(page.capitalize(), "=") + summaries[page] + "\n\n"
        _write_page(app, page, opening, header, found)
    return summaries


def _write_reference(app: Sphinx) -> None:
    summaries: dict[str, str] = {}
    rules = ""
    for header in all_headers():
        declarations = _declarations(header)
        for one in declarations:
            require_comments(header, one)
        if header.path.name == "rowfeed.h":
            summaries |= _write_main_header(app, header)
            rules = comment_markup(header.comment.partition("\n\n")[2], header)
        elif declarations:
            opening = heading(header.path.name, "=") + comment_markup(header.comment, header)
            _write_page(app, header.path.stem, opening, header, declarations)
            summaries[header.path.stem] = comment_markup(first_sentence(header.comment), header)
    rows = [[f":doc:`c/{page}`", summary] for page, summary in summaries.items()]
    contents = table(["Page", "About"], rows) + menu([f"c/{page}" for page in summaries])
    append(app, "docs/reference/c.md", rules + contents)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _write_reference)
