"""The Python reference: a page for each class of the package, one for its functions, and one for
each public module in it. Sphinx's autodoc fills them from the docstrings.

A name is public if it has no leading underscore, and is in its module's `__all__` if there is one.
"""

import contextlib
import importlib
import inspect
import pkgutil
from types import ModuleType
from typing import Any

import rowfeed
from markup import first_sentence, heading, literal, prose, table
from pages import append, menu, write
from sphinx.application import Sphinx
from sphinx.ext.autodoc.mock import mock
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging

# These are shown where they have a docstring.
OPERATORS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__"}


def _public(module: ModuleType) -> dict[str, Any]:
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    found = {name: getattr(module, name) for name in sorted(names)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def _members(cls: type) -> list[str]:
    """Its own, and those that it inherits from other classes of rowfeed."""
    names = []
    for base in cls.__mro__:
        if base.__module__.startswith("rowfeed"):
            names += [*inspect.get_annotations(base), *vars(base)]
    shown = {name for name in OPERATORS & set(names) if getattr(cls, name).__doc__}
    return [name for name in dict.fromkeys(names) if name[0] != "_" or name in shown]


def _is_described(cls: type, attribute: str) -> bool:
    """By a docstring under it, a `#:` comment, or its name in backticks in that of the class."""
    for base in cls.__mro__:
        if base.__module__.startswith("rowfeed"):
            comments = ModuleAnalyzer.for_module(base.__module__).find_attr_docs()
            if (base.__qualname__, attribute) in comments:
                return True
    return f"`{attribute}`" in (cls.__doc__ or "")


def _warn_of(name: str) -> None:
    logging.getLogger(__name__).warning(f"{name} is public, but has no docstring")


def _entry(module: ModuleType, name: str) -> str:
    value = getattr(module, name)
    if not inspect.isclass(value):
        kind = "function" if callable(value) else "data"
        return f".. auto{kind}:: {module.__name__}.{name}\n\n"
    text = f".. autoclass:: {module.__name__}.{name}\n\n"
    for member in _members(value):
        found = inspect.getattr_static(value, member, None)
        if isinstance(found, property):
            kind = "property"
        else:
            kind = "method" if callable(getattr(value, member, None)) else "attribute"
        if kind == "attribute" and not _is_described(value, member):
            _warn_of(f"{module.__name__}.{name}.{member}")
        text += f"   .. auto{kind}:: {member}\n\n"
    return text


def _link(code: str) -> str:
    name = code.removeprefix("rowfeed.")
    is_ours = name.partition(".")[0] in _public(rowfeed) and name.replace(".", "").isidentifier()
    return f":py:obj:`{code} <rowfeed.{name}>`" if is_ours else literal(code)


def _write_reference(app: Sphinx) -> None:
    pages: dict[str, str] = {}
    rows = []
    for name, value in _public(rowfeed).items():
        page = name if inspect.isclass(value) else "Functions"
        pages.setdefault(page, heading(page, "="))
        pages[page] += _entry(rowfeed, name)
        rows.append([_link(name), prose(first_sentence(value.__doc__ or ""), _link, "python")])
    for found in pkgutil.iter_modules(rowfeed.__path__, "rowfeed."):
        if "._" in found.name or found.name == "rowfeed.include":
            continue
        module = importlib.import_module(found.name)
        pages[found.name] = heading(found.name, "=") + f".. automodule:: {found.name}\n\n"
        pages[found.name] += "".join(_entry(module, name) for name in _public(module))
        summary = prose(first_sentence(module.__doc__ or ""), _link, "python")
        rows.append([f":py:mod:`{found.name}`", summary])
    for page, text in pages.items():
        write(app, f"docs/reference/python/{page}.rst", text)
    contents = table(["Name", "About"], rows) + menu([f"python/{page}" for page in pages])
    append(app, "docs/reference/python.md", contents)


def _convert_docstring(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    text = "\n".join(lines).strip()
    # A dataclass or a named tuple that has no docstring is given its signature as one.
    is_missing = not text or text.startswith(name.rpartition(".")[2] + "(")
    if is_missing and kind != "attribute":
        _warn_of(name)
    lines[:] = prose(text, _link, "python").splitlines()


def setup(app: Sphinx) -> None:
    # The reference needs nothing from these, and they take seconds to import.
    mocks = contextlib.ExitStack()
    mocks.enter_context(mock(["torch", "torch_geometric"]))
    app.connect("build-finished", lambda *_: mocks.close())
    app.connect("builder-inited", _write_reference)
    app.connect("autodoc-process-docstring", _convert_docstring)
