"""What each release made public is still there. Never edit the folders in tests/frozen.

`python tests/python/test_frozen.py FOLDER` writes a new release's header and names.
"""

import argparse
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rowfeed
from native import INCLUDE, MPICXX, ROOT, build_and_run

RELEASES = sorted((ROOT / "tests/frozen").iterdir())
# Each has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {
    ("rowfeed.GroupSampler", "*order='reference'"): "*order=None",
    ("rowfeed.SequenceSampler", "*order='reference'"): "*order=None",
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def declarations(folder):
    return re.sub(r"/\*.*?\*/", "", (folder / "rowfeed.h").read_text(), flags=re.DOTALL)


def structs(header):
    """Each struct's name, and the declaration and the name of each field."""
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        fields = [field.strip() for field in body.split(";")[:-1]]
        yield name, [(field, re.search(r"(\w+)(\)\(|$)", field)[1]) for field in fields]


@each_release
def test_the_header_keeps_every_constant_field_and_function(release, tmp_path):
    old = declarations(release)
    lines = ["#include <rowfeed.h>", "#define SAME(a, b) _Static_assert((a) == (b), #a);"]
    constants = re.findall(r"#define (?!ROWFEED_VERSION)(\w+) +(-?\d\S*)", old)
    lines += [f"SAME({name}, {value})" for name, value in constants]
    for name, fields in structs(old):
        lines.append(f"typedef struct {{ {'; '.join(field for field, _ in fields)}; }} old_{name};")
        for _, field in fields:
            now, then = (f"__typeof__((({kind}*)0)->{field})" for kind in (name, f"old_{name}"))
            lines.append(f"SAME(offsetof({name}, {field}), offsetof(old_{name}, {field}))")
            lines.append(f"SAME(__builtin_types_compatible_p({now}, {then}), 1)")
        if fields[0][1] != "struct_size":
            lines.append(f"SAME(sizeof({name}), sizeof(old_{name}))")
    # To name a function, it must be declared; to declare it again, its type must be the same.
    functions = re.findall(r"^(\w[\w *]*?\b(rowfeed_\w+)\([^;]*;)", old, re.MULTILINE)
    lines += [f"void* has_{name} = {name};\n{declared}" for declared, name in functions]
    assert len(functions) > 100
    (tmp_path / "same.c").write_text("\n".join([*lines, "int main(void) {}"]))
    build_and_run(tmp_path / "same.c", tmp_path, f"-I{INCLUDE}")


@each_release
def test_a_program_built_against_that_header_runs(release, tmp_path):
    flags = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{release}"
    assert build_and_run(release / "program.c", tmp_path, *flags) == "all is well\n"


@each_release
def test_a_cpp_program_of_that_release_builds_against_todays_headers(release, tmp_path):
    flags = "-std=c++11", "-Wall", "-Wextra", "-Werror", "-DOMPI_SKIP_MPICXX", f"-I{INCLUDE}"
    printed = build_and_run(release / "program.cpp", tmp_path, *flags, compiler=MPICXX)
    assert printed == "all is well\n"


@each_release
def test_the_python_examples_of_that_release_run(release, tmp_path, monkeypatch):
    _title, *pages = (release / "examples.md").read_text().split("\n## ")
    assert len(pages) > 10
    for page in pages:
        name = page.partition("\n")[0]
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        # What the pages take their reader to have.
        rows = np.random.default_rng(0).random((1000, 4), "float32")
        np.save("table.npy", rows)
        given = {"np": np, "rowfeed": rowfeed, "rows": rows, "other_rows": rows}
        code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        exec(compile(code, f"{release.name}/examples.md, {name}", "exec"), given)


def test_no_struct_has_padding_that_a_new_field_could_hide_in(tmp_path):
    (tmp_path / "padded.c").write_text("#include <rowfeed.h>\nint main(void) {}")
    build_and_run(tmp_path / "padded.c", tmp_path, f"-I{INCLUDE}", "-Wpadded", "-Werror")


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        ("*" if each.kind == each.KEYWORD_ONLY else "") + str(each.replace(annotation=each.empty))
        for each in found
    ]


def python_names():
    """Each public name, with its parameters if it has any."""
    for module in map(importlib.import_module, ["rowfeed", "rowfeed.compat", "rowfeed.pyg"]):
        for name in getattr(module, "__all__", dir(module)):
            if name.startswith("_") or inspect.ismodule(value := getattr(module, name)):
                continue
            made_by_us = name in ("Index", "KMeansResult")
            yield f"{module.__name__}.{name}", [] if made_by_us else parameters(value)
            ours = (c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("rowfeed"))
            for member in {m for c in ours for m in [*vars(c), *inspect.get_annotations(c)]}:
                if not member.startswith("_"):
                    found = parameters(getattr(value, member, None))
                    yield f"{module.__name__}.{name}.{member}", found


def command_flags(parser, command="rowfeed"):
    for action in parser._actions:
        yield from ((f"{command} {flag}", []) for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_flags(subparser, f"{command} {name}")


def public_names():
    from rowfeed._cli import parser

    return dict(sorted([*python_names(), *command_flags(parser())]))


@each_release
def test_python_names_parameters_and_command_flags_stay(release):
    now = public_names()
    for name, then in json.loads((release / "names.json").read_text()).items():
        assert name in now
        then = [CHANGED_DEFAULTS.get((name, each), each) for each in then]
        positional = [each for each in then if not each.startswith("*")]
        assert now[name][: len(positional)] == positional and set(then) <= set(now[name]), name
        assert not then or all("=" in each for each in set(now[name]) - set(then)), name


def test_an_array_is_a_dlpack_tensor():
    import torch

    pairs = [
        (
            f"ROWFEED_DEVICE_{ours}",
            "kDL" + ours.replace("_HOST", "Host").replace("_MANAGED", "Managed"),
        )
        for ours in re.findall(r"ROWFEED_DEVICE_(\w+) ", declarations(INCLUDE))
    ]
    theirs = (Path(torch.__file__).parent / "include/ATen/dlpack.h").read_text()
    for ours in re.findall(r"ROWFEED_DTYPE_(\w+) ", declarations(INCLUDE)):
        pairs.append((f"ROWFEED_DTYPE_{ours}", re.search(rf"kDL{ours}\b", theirs, re.I)[0]))
    twins = {
        "rowfeed_array": "DLTensor",
        "rowfeed_device": "DLDevice",
        "rowfeed_dtype": "DLDataType",
    }
    for name, fields in structs(declarations(INCLUDE)):
        if twin := twins.get(name):
            pairs.append((f"sizeof({name})", f"sizeof({twin})"))
            pairs += [(f"offsetof({name}, {f})", f"offsetof({twin}, {f})") for _, f in fields]
    assert len(pairs) == 30
    checks = "".join(f'_Static_assert({a} == {b}, "");\n' for a, b in pairs)
    command = ["cc", "-fsyntax-only", f"-I{INCLUDE}", "-include", "rowfeed.h", "-xc", "-"]
    subprocess.run(command, input=theirs + checks, text=True, check=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shutil.copy(INCLUDE / "rowfeed.h", folder)
    entries = (f"{json.dumps(name)}: {json.dumps(kept)}" for name, kept in public_names().items())
    (folder / "names.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
