"""The command line, in one process."""

import fcntl
import functools
import os
import pty
import re
import resource
import signal
import struct
import termios
from pathlib import Path

import numpy as np
import pytest
import rowfeed
from commands import finish, refusal, report, start
from rowfeed._cli.files import open_table
from tables import assert_same

TABLE = np.random.RandomState(0).standard_normal((120, 6)).astype(np.float32)
ENDLESS = "kmeans t.npy -k 9 --restarts 1000000000"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("t.npy", TABLE)
    os.mkdir("shards")
    for i, piece in enumerate(np.split(TABLE, 12)):
        np.save(f"shards/part{i}.npy", piece)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("table", ["t.npy", "shards", "shards/part*", "as a shell expands it"])
def test_kmeans_saves_what_the_library_finds(table):
    paths = sorted(Path("shards").iterdir()) if " " in table else [table]
    found, expected = (
        report("kmeans -k 5 -o c.npy --labels l.npy", *paths),
        rowfeed.kmeans(TABLE, 5),
    )
    assert_same(np.load("c.npy"), expected.centroids)
    assert_same(np.load("l.npy"), expected.labels)
    assert (found["rows"], found["dim"], found["ending"]) == (120, 6, expected.ending)
    assert found["objective"] == expected.stats[-1].objective


def test_listed_paths_have_the_order_of_a_folder():
    def first_values(*paths):
        return open_table(paths)[range(len(paths))].tolist()

    for folder in ("grid", "rank2", "rank10"):
        os.mkdir(folder)
    # By their numbers, 2-10 would come first. A folder sorts names of one length by their letters.
    paths = ["grid/10-2.npy", "grid/2-10.npy", "rank2/rows.npy", "rank10/rows.npy"]
    for number, path in enumerate(paths):
        np.save(path, [number])
    assert rowfeed.UnifiedTensor("grid")[[0, 1]].tolist() == [0, 1]
    assert first_values(paths[1], paths[0]) == [0, 1]
    assert first_values(paths[3], paths[2]) == [2, 3]
    assert first_values(paths[3], paths[0]) == [3, 0]


def test_kmeans_flags_are_the_librarys_options():
    weights = np.arange(120.0)
    np.savez("both.npz", rows=TABLE, other=weights)
    np.save("w.npy", weights)
    np.save("start.npy", TABLE[:4])
    for flags, options in {
        "--init start.npy --weights w.npy --iterations 2 --spherical": dict(
            init=TABLE[:4], weights=weights, iterations=2, spherical=True
        ),
        "--init kmeans++ --seed 7 --restarts 3 --tolerance 0.1 --max-rows-per-centroid 20": dict(
            init="kmeans++", seed=7, restarts=3, tolerance=0.1, max_rows_per_centroid=20
        ),
        "--hierarchical --checkpoint saved --device cpu": dict(hierarchical=True),
    }.items():
        report(f"kmeans both.npz --name rows --k 4 --output c.npy {flags}")
        assert_same(np.load("c.npy"), rowfeed.kmeans(TABLE, 4, **options).centroids)
    assert os.path.exists("saved")


def test_partition_by_ranges_or_by_a_book_and_info_on_the_result():
    assert report("partition shards --partitions 7 -o even")["owned_rows"] == [17] * 6 + [18]
    last = rowfeed.PartitionedStore.open("even", partition=6)
    assert_same(last.local("rows", range(102, 120)), TABLE[102:])

    np.save("book.npy", np.arange(120) % 3)
    np.save("hot.npy", np.arange(120))
    flags = "--book book.npy --hotness hot.npy --cache-rows 2 --table-name paper"
    assert report(f"partition t.npy -o dealt {flags}")["owned_rows"] == [40, 40, 40]
    ids = [*range(0, 120, 3), 119, 118]
    assert_same(rowfeed.PartitionedStore.open("dealt").local("paper", ids), TABLE[ids])
    assert report("info dealt") == {
        "kind": "partitions",
        "partitions_present": [0, 1, 2],
        "tables": [{"name": "paper", "shape": [120, 6], "dtype": "float32"}],
    }
    assert report("info dealt/part-1/") == {**report("info dealt"), "partitions_present": [1]}


def test_partitions_are_compressed_on_request_or_as_their_source_is():
    store = rowfeed.FeatureStore(TABLE, storage="int8")
    store.save("small")
    assert report("info small")["storage"] == "int8"
    for out, source in {"a": "t.npy --storage int8", "b": "small"}.items():
        report(f"partition {source} --partitions 1 -o {out}")
        assert report(f"info {out}/part-0/table-0.safetensors")["storage"] == "int8"
        rows = rowfeed.PartitionedStore.open(out).local("rows", range(120))
        np.testing.assert_allclose(rows, store[range(120)], rtol=1e-5)


def test_info_on_tables_and_stores():
    np.savez_compressed("packed.npz", TABLE)
    found = report("info shards packed.npz")
    assert (found["kind"], found["shape"], found["dtype"]) == ("table", [240, 6], "float32")
    assert found["mapped_bytes"] == found["converted_bytes"] == TABLE.nbytes
    rowfeed.FeatureStore(TABLE, ids=np.arange(120) * 9).save("store")
    status, printed, _ = finish(start("info store"))
    assert status == 0 and printed.split()[:5] == ["kind", "store", "shape", "[120,", "6]"]


def test_doctor_without_a_gpu():
    env = {"ROWFEED_THREADS": "3", "ROWFEED_SIMD": "portable", "CUDA_VISIBLE_DEVICES": ""}
    found = report("doctor", env=env)
    assert (found["threads"], found["instruction_set"]) == (3, "portable")
    assert (found["driver"], found["gpus"], found["problems"]) == (None, [], [])
    assert "GPU" in found["driver_error"] and found["nccl"].startswith("2.")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND; see rowfeed --help"),
        ("kmeans t.npy -k 0 -o c.npy", "'0' is not a positive whole number"),
        ("kmeans t.npy -k 2 -o c.npy --iter 3", "unrecognized arguments: --iter"),
        ("kmeans t.npy -k 2 -o c.npy --device gpu", "neither cpu nor GPUs"),
        ("kmeans t.npy -k 2 -o c.npy --device 99", "GPU 99"),
        ("kmeans t.npy -k 2 -o c.npy --memory-budget 1", "budget"),
        ("kmeans t.npy -k 2 -o c.npy --weights t.npy", "one value for each of the table's 120"),
        ("kmeans t.npy -k 2 -o c.npy --init kmeans", "--init is kmeans, but must be random"),
        ("kmeans t.npy -k 2 --output=", "--output is empty"),
        ("partition t.npy --partitions 2 --output=", "--output is empty"),
        ("kmeans t.npy -k 121 -o c.npy", "k is 121"),
        ("info t.csv", "CSV or TSV text; `rowfeed convert` makes"),
        ("partition t.npy --partitions 121 -o out", "only 120 rows"),
        ("partition t.npy --partitions 2 -o full", "name a new or empty folder"),
        # These would run for ever if outputs were not checked first.
        (f"{ENDLESS} -o missing/c.npy", "cannot write missing/c.npy: No such file"),
        (f"{ENDLESS} -o full", "not a regular file"),
        (f"{ENDLESS} -o c.npy --labels {'x' * 300}", "too long"),
        (f"{ENDLESS} -o c.csv", "saved as .npy"),
        (f"{ENDLESS} -o c.npy --labels ./c.npy", "--output and --labels are both"),
        (f"{ENDLESS} -o link.npy", "would overwrite the input t.npy"),
        (f"{ENDLESS} -o c.npy --checkpoint t.npy", "would overwrite the input t.npy"),
        ("kmeans full -k 2 -o t.npy", "would overwrite the input full"),
        ("kmeans shards -k 2 -o shards/c.npy", "would lie among the shards"),
        ("kmeans shards/part* -k 2 -o shards/part3.npy", "would lie among the shards"),
    ],
    ids=lambda text: text[-40:],
)
def test_bad_input_is_one_line_and_changes_nothing(line, message):
    Path("t.csv").write_text("1,2\n3,4\n")
    os.mkdir("full")
    os.symlink("t.npy", "link.npy")
    os.symlink("../t.npy", "full/0.npy")
    before = contents()
    assert re.search(message, refusal(line))
    assert contents() == before


def test_a_files_name_cannot_break_the_line_or_drive_the_terminal():
    assert r"cannot open a\nb\x1b[2J.npy" in refusal("info", "a\nb\x1b[2J.npy")


def test_a_warning_is_one_line():
    np.save("same.npy", np.ones((5, 2)))
    status, _, errors = finish(start("kmeans same.npy -k 2 -o c.npy"))
    assert status == 0 and re.fullmatch("rowfeed: warning: k is 2, but .*\n", errors)


def test_a_write_that_fails_leaves_both_outputs_as_they_were():
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    report("kmeans t.npy -k 2 -o c.npy --labels l.npy")
    before = contents()
    line = refusal("kmeans t.npy -k 3 -o c.npy --labels l.npy", preexec_fn=small_files)
    assert (
        line.endswith("l.npy: 1088 bytes are over the file size limit of 500 (ulimit -f)")
        and contents() == before
    )


@pytest.mark.parametrize("size", [(24, 120), (0, 0)], ids=["sized", "of no known size"])
def test_a_terminal_gets_a_bar_and_ctrl_c_stops_the_work(size):
    before = contents()
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    default_handler = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": theirs, "env": {"TERM": "xterm"}, "preexec_fn": default_handler}
    program, shown = start(f"{ENDLESS} -o c.npy", **options), b""
    os.close(theirs)
    try:
        while not re.search(rb"clustering: +0%.* \d+/25000000000 .*objective", shown):
            shown += os.read(ours, 4096)
        program.send_signal(signal.SIGINT)
        while not shown.endswith(b" \rrowfeed: interrupted\r\n"):
            shown += os.read(ours, 4096)
        assert finish(program)[:2] == (-signal.SIGINT, "")
    finally:
        program.kill()
        os.close(ours)
    assert shown.count(b"\n") == 1 and contents() == before


def test_a_closed_pipe_is_silent_and_a_full_disk_is_not():
    reader, writer = os.pipe()
    os.close(reader)
    for line in ("info t.npy", "--help"):
        assert finish(start(line, stdout=writer)) == (-signal.SIGPIPE, None, "")
    os.close(writer)
    with open("/dev/full", "w") as full:
        assert "standard output: No space left" in refusal("info t.npy", stdout=full)
