"""Copies the manual into Sphinx's source folder, and makes its menu.

Every file keeps its path, so a link means the same here as on GitHub. A source file or a folder
that a page links to gets a page of that name, which shows it.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markup import heading
from sphinx.application import Sphinx
from sphinx.util import logging

ROOT = Path(__file__).parents[2]

# A page is listed under the first pattern that it matches.
MENU = {
    "Start": ["docs/install.md", "docs/concepts.md", "docs/choosing.md"],
    "Guides": ["docs/guides/*.md"],
    "Topics": ["docs/topics/*.md"],
    "Reference": ["docs/reference/c.md", "docs/reference/cpp.md", "docs/reference/*.md"],
    "More": ["docs/performance.md", "docs/troubleshooting.md", "docs/*.md", "CHANGELOG.md"],
    "Internals": ["docs/internals/*.md", "docs/**/*.md"],
}
IMAGES = {".png", ".svg"}
LEXERS = {".h": "c", ".hpp": "cpp", ".cpp": "cpp", ".cu": "cuda", ".py": "python", ".rs": "rust"}

COMMAND_REFERENCE = """
.. argparse::
   :module: rowfeed._cli
   :func: parser
   :nodefault:
"""
# `make docs` puts the output of `cargo doc` there.
RUST_REFERENCE = """
.. raw:: html

   <p><a href="../../rust/rowfeed/index.html">Open the reference of the Rust crate.</a></p>
"""


def warn(message: str, path: Path, line: int | str = "") -> None:
    logging.getLogger(__name__).warning(message, location=f"{path.relative_to(ROOT)}:{line}")


def write(app: Sphinx, path: str | Path, text: str) -> None:
    """Writes a file in Sphinx's source folder."""
    target = Path(app.srcdir, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)


def append(app: Sphinx, page: str, markup: str) -> None:
    """Adds Sphinx's markup to the end of the copy of a Markdown page."""
    with Path(app.srcdir, page).open("a") as copy:
        copy.write(f"\n```{{eval-rst}}\n{markup}\n```\n")


def menu(names: list[str], caption: str = "") -> str:
    entries = "".join(f"   {name}\n" for name in names)
    title = f"   :caption: {caption}\n" if caption else ""
    return f".. toctree::\n   :hidden:\n{title}\n{entries}\n"


def _linked_paths(page: Path) -> Iterator[Path]:
    """The files and folders that a page links to or shows."""
    for block in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        for token in block.children or []:
            link = urlsplit(str(token.attrs.get("href") or token.attrs.get("src") or ""))
            if link.scheme or not link.path:
                continue
            path = Path(os.path.normpath(page.parent / unquote(link.path)))
            if path.exists() and path.is_relative_to(ROOT):
                yield path
            else:
                warn(f"broken link: {link.path}", page, block.map[0] + 1 if block.map else "")


def _show_source(app: Sphinx, path: Path) -> None:
    """Writes a page that shows a file, or each file of a folder."""
    name = path.relative_to(ROOT)
    text = ":nosearch:\n\n" + heading(f"``{name}``", "=")
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file != path:
            if file.suffix not in LEXERS:
                continue
            text += heading(f"``{file.name}``", "-")
        text += f".. literalinclude:: /{os.path.relpath(file, app.srcdir)}\n"
        text += f"   :language: {LEXERS.get(file.suffix, 'text')}\n\n"
    write(app, f"{name}.rst", text)


def _copy_with_links(app: Sphinx, path: Path, done: set[Path]) -> None:
    if path in done:
        return
    done.add(path)
    if path.suffix not in {".md", *IMAGES}:
        return _show_source(app, path)
    copy = Path(app.srcdir, path.relative_to(ROOT))
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, copy)
    if path.suffix == ".md":
        for linked in _linked_paths(path):
            _copy_with_links(app, linked, done)


def _sections() -> Iterator[tuple[str, list[Path]]]:
    """The menu. The pages of one pattern are in the order in which the README last names them."""
    readme = (ROOT / "README.md").read_text()

    def place(page: Path) -> tuple[bool, int, Path]:
        mention = readme.rfind(f"({page.relative_to(ROOT)})")
        return mention < 0, mention, page

    listed: set[Path] = set()
    for caption, patterns in MENU.items():
        pages = []
        for pattern in patterns:
            pages += sorted(set(ROOT.glob(pattern)) - listed, key=place)
            listed.update(pages)
        yield caption, pages


def _copy_manual(app: Sphinx) -> None:
    done: set[Path] = set()
    _copy_with_links(app, ROOT / "README.md", done)
    for caption, pages in _sections():
        for page in pages:
            _copy_with_links(app, page, done)
        append(app, "README.md", menu([str(page.relative_to(ROOT)) for page in pages], caption))
    append(app, "docs/reference/cli.md", COMMAND_REFERENCE)
    append(app, "docs/reference/rust.md", RUST_REFERENCE)


def _add_front_page(app: Sphinx, failure: Exception | None) -> None:
    if failure is None and app.builder.format == "html":
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    # The references add to the copies, so this comes before them.
    app.connect("builder-inited", _copy_manual, priority=100)
    app.connect("build-finished", _add_front_page)
