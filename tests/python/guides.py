"""Runs a page of docs/guides as its reader would, in an empty folder.

The blocks are taken in order:

- A block that follows "Save this as `NAME`" is written to that file.
- An `sh` block runs in bash, unless it installs something.
- The `python` blocks are one session.
- A `text` block shows what the reader should see, and is compared with the output.

This needs only the standard library, so that tests/install can use it with another Python.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

GUIDES = sorted((Path(__file__).parents[2] / "docs/guides").glob("*.md"))

NUMBER = r"\d+(?:[.,]\d+)*"
ACCURACY = r"accuracy:? (?:is )?([01]\.\d+)"

# The session makes these calls for the blocks that are not Python.
PRELUDE = """\
def _save(name, text):
    with open(name, "w") as file:
        file.write(text)

def _shell(commands):
    import subprocess
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", commands], check=True)
"""


class Block(NamedTuple):
    language: str
    code: str
    file_name: str | None


def blocks(page):
    """The page's code blocks. The paragraph before one may say to save it as a file."""
    pattern = r"(.*?)^ *```(\w*)\n(.*?)^ *```"
    for before, language, code in re.findall(pattern, page.read_text(), re.M | re.S):
        paragraph = " ".join(before.strip().rpartition("\n\n")[2].split())
        saved = re.search(r"[Ss]ave (?:this|it) as `([^`]+)`", paragraph)
        yield Block(language, textwrap.dedent(code), saved[1] if saved else None)


def session(page):
    """One Python program that does all that the page tells its reader to do."""
    steps = [PRELUDE]
    for block in blocks(page):
        if block.file_name:
            steps.append(f"_save({block.file_name!r}, {block.code!r})")
        elif block.language == "python":
            steps.append(block.code)
        elif block.language == "sh":
            if not re.search(r"\b(pip|make) install\b", block.code):
                steps.append(f"_shell({block.code!r})")
        else:
            assert block.language == "text", f"{page.name} has a block that is never run: {block}"
    return "\n".join(steps)


def check_output(page, output):
    """Each line that the page shows was printed. Its numbers may differ, but not an accuracy."""
    printed = [" ".join(re.sub(NUMBER, "0", line).split()) for line in output.splitlines()]
    shown = "".join(block.code for block in blocks(page) if block.language == "text")
    for line in shown.splitlines():
        words = " ".join(re.sub(NUMBER, "0", line).split())
        assert words in [*printed, "", "..."], f"{page.name} shows {line!r}, but got:\n{output}"
    if promised := re.findall(ACCURACY, shown):
        reached = re.findall(ACCURACY, output)[-1]
        assert abs(float(reached) - float(promised[-1])) < 0.03, output


def run_guide(page, folder, python=sys.executable, timeout=170):
    """Follows the page in `folder`, with that Python and its commands. Returns what was printed."""
    hints = {"PYTHONPATH", "LD_LIBRARY_PATH"}
    env = {name: value for name, value in os.environ.items() if name not in hints}
    env["PATH"] = f"{Path(python).parent}:{env['PATH']}"
    # PyTorch's idle threads would spin, which takes several times as long beside other tests.
    env["OMP_WAIT_POLICY"] = "passive"
    (folder / "session.py").write_text(session(page))
    command = [python, "-u", "session.py"]
    done = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=timeout
    )
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    check_output(page, output)
    return output
