"""Sphinx's settings for the manual's site, which `make docs` builds.

Sphinx starts with an empty source folder. `pages` copies the Markdown pages into it, and each
`*_reference` module adds the pages of one language. A broken link or an undocumented public name is
a warning, and any warning fails the build.

- `headers` reads the declarations in include/ and their comments.
- `markup` turns a comment or a docstring into Sphinx's markup.
"""

import sys
from pathlib import Path

import rowfeed

sys.path.insert(0, str(Path(__file__).parent))

project = "rowfeed"
release = rowfeed.__version__
root_doc = "README"

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx_copybutton",
    "sphinxarg.ext",
    "pages",
    "c_reference",
    "cpp_reference",
    "python_reference",
]

# Links and anchors work as they do on GitHub.
myst_heading_anchors = 6
myst_ref_domains = ["std"]
myst_enable_extensions = ["html_image", "strikethrough"]
# Curly quotes and dashes would spoil the command's flags.
smartquotes = False
suppress_warnings = [
    "misc.highlighting_failure",  # the block is still shown
    "toc.not_included",  # a linked source file is in no menu
]

python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"rowfeed {release}"
html_static_path = ["wide.css"]
html_css_files = ["wide.css"]
html_copy_source = False
html_show_copyright = False
