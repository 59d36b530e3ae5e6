"""The C++ reference: a page for each header.

What is in a namespace `detail` is left out, with two exceptions. A class shows the methods that it
inherits from there as its own. `detail::Owner` is the base of nearly all, so it is shown once.
"""

import dataclasses
import re
from typing import Any

from c_reference import c_names, comment_markup, entry
from headers import Declaration, Header, all_headers, require_comments
from markup import heading, table
from pages import append, menu, write
from sphinx.application import Sphinx

OWNER = "Owner"


def _is_public(header: Header, declaration: Declaration) -> bool:
    if "detail" in declaration.namespace:
        return declaration.name == OWNER
    return header.path.suffix == ".hpp" or bool(declaration.namespace)


def _with_bases(declaration: Declaration, hidden: dict[str, Declaration]) -> Declaration:
    """A class as its users see it."""
    shown = dataclasses.replace(declaration, members=list(declaration.members))
    for base in declaration.bases:
        found = re.match(r"detail::(\w+)<(\w+)", base)
        if not found:
            shown.signatures = [f"{declaration.name} : public {base}"]
            continue
        base_name, c_type = found.groups()
        if base_name == "Options":
            note = f"It has the fields of {c_type}, which start out with their defaults."
        else:
            note = f"It is a shared reference to a {c_type}."
            shown.signatures = [f"{declaration.name} : public detail::{OWNER}"]
            shown.members += hidden[base_name].members if base_name != OWNER else []
        shown.comment += f"\n\n{note}" if shown.comment else ""
    return shown


def _write_reference(app: Sphinx) -> None:
    everything = [one for header in all_headers() for one in header.declarations]
    hidden = {one.name: one for one in everything if "detail" in one.namespace}
    rows = []
    pages = []
    for header in all_headers():
        public = [one for one in header.declarations if _is_public(header, one)]
        if not public:
            continue
        text = heading(header.path.name, "=") + comment_markup(header.comment, header)
        for one in public:
            shown = _with_bases(one, hidden)
            require_comments(header, shown)
            text += f".. cpp:namespace:: {one.namespace or 'NULL'}\n\n"
            text += entry("c" if one.kind == "macro" else "cpp", header, shown)
        page = f"cpp/{header.path.stem}"
        write(app, f"docs/reference/{page}.rst", text)
        pages.append(page)
        names = {one.name: one.namespace for one in public if one.namespace}
        links = [f":cpp:any:`{name} <{namespace}::{name}>`" for name, namespace in names.items()]
        rows.append([f":doc:`{page}`", ", ".join(links)])
    append(app, "docs/reference/cpp.md", table(["Header", "Names"], rows) + menu(pages))


def _link_to_c(app: Sphinx, environment: Any, reference: Any, text: Any) -> Any:
    """Makes a C type in a C++ signature a link to the C reference."""
    name = reference["reftarget"]
    if reference.get("refdomain") != "cpp" or name not in c_names():
        return None
    domain = environment.domains["c"]
    page = reference.get("refdoc", environment.docname)
    return domain.resolve_xref(environment, page, app.builder, "type", name, reference, text)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _write_reference)
    app.connect("missing-reference", _link_to_c)
