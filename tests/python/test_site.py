"""The site's build fails on each kind of fault. `make docs` runs it on the real manual."""

import shutil
import subprocess
import sys

import pytest
from native import ROOT

FILES = {
    "README.md": """
# Front

[good](docs/topics/new.md#c-and-c) [source](include/rowfeed.h) [folder](include)
[no page](docs/absent.md) [no anchor](docs/topics/new.md#absent) [none here](#nowhere)
""",
    "docs/topics/new.md": "# New\n\n## C and C++\n\n[front](../../README.md#front)\n",
    "include/rowfeed.h": """\
/* A header. */
#define ROWFEED_H

/** A thing. */
typedef struct rowfeed_thing rowfeed_thing;

/** Unlike rowfeed_thing_absent, it exists. */
void rowfeed_thing_good(struct rowfeed_thing *thing);

void rowfeed_thing_bare(struct rowfeed_thing *thing);

#define ROWFEED_BARE 1
""",
    "include/rowfeed/thing.hpp": """\
// Part of rowfeed.hpp: a thing.
namespace rowfeed {

// A thing.
class Thing {
 public:
  // See rowfeed_thing_good.
  void good(int times = 1) const {}
  void bare() const {}

 private:
  void hidden();
};

}
""",
    **{
        f"docs/reference/{name}.md": f"# {name}\n" for name in ["c", "cpp", "python", "cli", "rust"]
    },
}

# A small package stands for the real one, whose reference takes seconds.
BUILD = '''
import sys, rowfeed, sphinx.cmd.build

class Thing:
    """A thing."""
    __module__ = "rowfeed"
    size: int
    def good(self): "It has a docstring."
    def bare(self): pass

import rowfeed._cli
rowfeed.Thing, rowfeed.__all__, rowfeed.__path__ = Thing, ["Thing"], []
sys.exit(sphinx.cmd.build.main("-q -W -b dummy -c docs/site source output".split()))
'''

FAULTS = [
    "README.md:4: WARNING: broken link: docs/absent.md",
    "local id not found in doc 'docs/topics/new': 'absent'",
    "'nowhere'",
    "include/rowfeed.h:10: WARNING: rowfeed_thing_bare is public, but has no comment",
    "ROWFEED_BARE is public, but has no comment",
    "a comment names rowfeed_thing_absent, which no header declares",
    "include/rowfeed/thing.hpp:9: WARNING: Thing::bare is public, but has no comment",
    "rowfeed.Thing.bare is public, but has no docstring",
    "rowfeed.Thing.size is public, but has no docstring",
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "docs/site", root / "docs/site")
    (root / "source").mkdir()
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, "-c", BUILD]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_fails_the_build(build, fault):
    assert fault in build.stderr
    assert build.returncode == 1


def test_nothing_else_is_reported(build):
    # Sphinx reports the absent page a second time.
    known = [*FAULTS, "docs/absent"]
    assert not [line for line in build.stderr.splitlines() if not any(k in line for k in known)]
