"""Input past a limit is refused at once: each case runs with caps on memory and processor time."""

import struct
import zipfile
import zlib

import numpy as np
import pytest
import rowfeed
from processes import run_python
from table_files import npy, npy_of

SHARDS = 32768
CAPPED = """
    import resource, time
    rowfeed.set_threads(1)
    room = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (64 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 3,) * 2)
    try:
        rowfeed.UnifiedTensor([sys.argv[1]] * int(sys.argv[2]))
    except rowfeed.Error as error:
        print(error)
"""


def refusal(path, times=1):
    return run_python(CAPPED, path, times)


def archive(member, claimed):
    """A zip file of one compressed member, whose size is as claimed."""

    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr("a.npy", member)
            file.filelist[0].file_size = claimed or len(member)

    return write


def bomb(path):
    """It does inflate to a GiB, from a MiB."""
    head, packer = npy_of("'|u1'", f"({1 << 30},)"), zlib.compressobj(9, wbits=-15)
    first, zeros = (
        packer.compress(p) + packer.flush(zlib.Z_FULL_FLUSH) for p in (head, bytes(1 << 20))
    )
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("a.npy", first + zeros * 1024 + packer.flush())
        member = file.filelist[0]
        member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, len(head) + (1 << 30)


def many_members(path):
    with zipfile.ZipFile(path, "w") as file:
        for i in range(300):
            file.writestr(f"{i:060000}.npy", b"")


HUGE = npy_of("'|u1'", f"({1 << 50},)")
CASES = {
    "nested.npy": (npy("{'descr': " + "[" * 30000 + "]" * 30000 + "}"), "structured array"),
    "signs.npy": (npy_of("'<f4'", "(" + "-" * 60001 + "1,)"), "header is damaged"),
    "axes.npy": (npy_of("'<f4'", "(" + "1," * 30000 + ")"), "at most 32"),
    "many.npz": (many_members, "the limit is 16777216"),
    "false header.npz": (archive(HUGE, None), "truncated"),
    "false size.npz": (archive(HUGE, 1 << 51), "cannot inflate to"),
    "bomb.npz": (bomb, "1073741824 bytes"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit(name, tmp_path):
    (content, message), path = CASES[name], tmp_path / name
    content(path) if callable(content) else path.write_bytes(content)
    error = refusal(path)
    assert error.startswith(f"{path}: ") and message in error and len(error) < 1000


def test_the_most_shards_open_and_one_more_does_not(tmp_path):
    folder, one = tmp_path / "shards", tmp_path / "one.u8bin"
    folder.mkdir()
    one.write_bytes(struct.pack("<IIB", 1, 1, 7))
    for i in range(SHARDS):
        (folder / f"{i}.u8bin").hardlink_to(one)
    tensor = rowfeed.UnifiedTensor(folder)
    assert (len(tensor), tensor[[SHARDS - 1]].tolist()) == (SHARDS, [[7]])
    with pytest.raises(ValueError, match=f"{SHARDS + 1} shards, but the limit is {SHARDS}"):
        rowfeed.UnifiedTensor([tensor, np.ones((1, 1), "u1")])
    (folder / "last.u8bin").hardlink_to(one)
    assert f"more than {SHARDS} shards" in refusal(folder)
    assert f"the limit is {SHARDS}" in refusal(one, times=SHARDS + 1)
