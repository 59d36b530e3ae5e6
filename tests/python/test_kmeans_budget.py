"""A memory budget, against what a process really takes."""

import hashlib
import re

import numpy as np
import pytest
import rowfeed
from processes import run_python
from ranks import on_ranks, raised

ROWS = np.random.RandomState(0).standard_normal((3000, 8)).astype(np.float32)

# RLIMIT_DATA caps private writable memory, touched or not, and leaves mapped files out. Unlike a
# sample it misses no peak, but the engine can do without what it is refused, so both are used.
MEASURE = """
    import hashlib, resource, threading, time

    def status(field):
        return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) << 10

    def held():
        return status("RssAnon") + status("RssShmem")

    def watch():
        global peak
        while True:
            peak = max(peak, held())
            time.sleep(0.001)

    path, k, options, capped = sys.argv[1], int(sys.argv[2]), eval(sys.argv[3]), eval(sys.argv[4])
    rows = eval(sys.argv[5])
    peak = 0
    threading.Thread(target=watch, daemon=True).start()
    rowfeed.kmeans(path, 1, iterations=0)  # starts the threads
    before = peak = held()
    if capped:
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + options["memory_budget"], -1))
    result = rowfeed.kmeans(rows, k, **options)
    print(peak - before, hashlib.sha256(result.centroids).hexdigest())
"""


def named(error):
    assert isinstance(error, ValueError)
    return int(re.search(r"memory_budget is \d+, but must be at least (\d+) bytes", str(error))[1])


def least(rows, k, **options):
    return named(raised(rowfeed.kmeans, rows, k, **options | {"memory_budget": 1}))


@pytest.fixture(autouse=True)
def two_threads():
    rowfeed.set_threads(2)
    yield
    rowfeed.set_threads(0)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("budget") / "rows.npy"
    np.save(path, np.random.default_rng(0).random((400_000, 64), np.float32))
    yield path
    path.unlink()


def measure(file, k, options, capped=False, rows="path"):
    """The bytes that a fit takes, and its digest. `rows` is code, in which `path` is the file."""
    printed = run_python(MEASURE, file, k, options, capped, rows, env={"ROWFEED_THREADS": "2"})
    return int(printed.split()[0]), printed.split()[1]


def test_speed_is_given_up_before_the_budget(file):
    options = {"iterations": 4}
    smallest = least(file, 512, **options)
    assert file.stat().st_size > 7 * smallest
    free, expected = measure(file, 512, options)
    assert free > 4 * smallest
    for budget in (smallest, 4 * smallest):
        taken, digest = measure(file, 512, options | {"memory_budget": budget})
        assert taken <= budget and digest == expected
    assert taken > smallest  # what is spare gets used


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (8, {"init": "kmeans++", "restarts": 2, "spherical": True}),
        (10_000, {"max_rows_per_centroid": 2}),
        (20_000, {"hierarchical": True}),
    ],
)
def test_the_least_budget_is_enough(file, tmp_path, k, options):
    options = options | {"iterations": 2}
    expected = measure(file, k, options)[1]
    options["checkpoint"] = str(tmp_path / "fit")
    options["memory_budget"] = budget = least(file, k, **options)
    assert file.stat().st_size > 2 * budget
    for _ in ("fresh", "resumed"):
        taken, digest = measure(file, k, options, capped=True)
        assert taken <= budget and digest == expected


def test_the_least_budget_is_enough_under_a_cap_and_for_a_start_without_codes(file):
    rows = "rowfeed.UnifiedTensor(path).slice(0, 100_000)"
    options = {"init": "kmeans++", "iterations": 1, "max_cluster_rows": 3125}
    table = rowfeed.UnifiedTensor(file).slice(0, 100_000)
    expected = hashlib.sha256(rowfeed.kmeans(table, 32, **options).centroids).hexdigest()
    options["memory_budget"] = budget = least(table, 32, **options)
    taken, digest = measure(file, 32, options, capped=True, rows=rows)
    assert taken <= budget and digest == expected


def test_the_error_names_the_neediest_rank():
    def run(comm):
        rows = np.split(ROWS, [100])[comm.rank]
        error = raised(rowfeed.kmeans, rows, 20, comm=comm, memory_budget=1)
        budget = named(error) + (1 - comm.rank) * 10**9
        return str(error), rowfeed.kmeans(rows, 20, comm=comm, memory_budget=budget).centroids

    for message, centroids in on_ranks(2, run):
        assert message.startswith("rank 1: ")
        assert centroids.tobytes() == rowfeed.kmeans(ROWS, 20).centroids.tobytes()


@pytest.mark.parametrize("kind", ["int8 store", "column-major", "big-endian"])
def test_rows_that_need_decoding_are_read_inside_the_budget(file, tmp_path, kind):
    plain = np.load(file, mmap_mode="r")
    if kind == "int8 store":
        rows = rowfeed.FeatureStore(file, storage="int8")
        code = "rowfeed.FeatureStore(path, storage='int8')"
        plain = rows[np.arange(len(plain))]
    else:
        rows = tmp_path / "rows.npy"
        np.save(rows, np.asfortranarray(plain) if kind == "column-major" else plain.astype(">f4"))
        code = repr(str(rows))
    for hierarchical in (False, True):
        options = {"iterations": 2, "hierarchical": hierarchical}
        expected = hashlib.sha256(rowfeed.kmeans(plain, 16, **options).centroids).hexdigest()
        options["memory_budget"] = budget = least(rows, 16, **options)
        assert plain.nbytes > 4 * budget
        taken, digest = measure(file, 16, options, capped=True, rows=code)
        assert taken <= budget and digest == expected
