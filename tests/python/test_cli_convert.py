"""`rowfeed convert`, and the other commands on files that have columns."""

import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rowfeed
import torch
from commands import refusal, report
from rowfeed import FeatureStore, _cli
from tables import assert_same

ROWS = np.random.default_rng(0).normal(size=(40, 3))
IDS = np.arange(40) * 3
NAMES = [f"{i:03}" for i in IDS]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pa.table({"id": IDS, "doc": NAMES, "embedding": list(ROWS)})
    for part in 0, 1:
        Path(f"in/{part}").mkdir(parents=True)
        pq.write_table(table[20 * part :][:20], f"in/{part}/t.parquet", row_group_size=7)


def run(line, *more):
    """The command's report, from this process, which is quicker."""
    flags = _cli.parser().parse_args([*line.split(), *more])
    return flags.run(flags, _cli.Job())


def test_anything_becomes_a_store_or_an_array():
    made = report("convert in/*/*.parquet --ids doc --storage f16 -o s.safetensors")
    assert made["shape"] == [40, 3]
    halves = FeatureStore(ROWS, storage="f16")[range(40)]
    assert_same(FeatureStore.open("s.safetensors")[NAMES], halves)
    run("convert s.safetensors --storage int8 -o again.safetensors")
    assert FeatureStore.open("again.safetensors").ids.tolist() == NAMES
    with pytest.raises(ValueError, match="cannot hold the ids"):
        run("convert s.safetensors -o t.npy")

    torch.save({"x": torch.tensor(ROWS.T).T.clone(), "id": torch.tensor(IDS)}, "t.pt")
    np.savez_compressed("t.npz", x=ROWS, id=IDS)
    np.save("ids.npy", IDS)
    for source in "t.pt --ids id", "t.npz --ids id", "in/*/t.parquet --ids ids.npy":
        run(f"convert {source} -o s.safetensors")
        assert_same(FeatureStore.open("s.safetensors")[IDS], ROWS)
    run("convert in/** -o t.npy")
    assert_same(np.load("t.npy"), ROWS)
    assert "among the shards" in refusal("convert in/*/* -o in/1/t.npy")


def text(delimiter=",", header="a,b,c", end="\n", point="."):
    lines = [delimiter.join(map(repr, row)).replace(".", point) for row in ROWS.tolist()]
    return end.join([header.replace(",", delimiter)] * bool(header) + lines)


TEXTS = {
    "t.csv": (text().encode(), ""),
    "T.TSV.GZ": (gzip.compress(text("\t").encode()), ""),
    "excel.csv": ((text(end="\r\n") + "\r\n,,\r\n\r\n").encode("utf-8-sig"), ""),
    "blank lines.csv": (text(end="\n\n").encode(), ""),
    "spaces.csv": (text(", ").encode(), ""),
    "numpy.txt": (text(header="").encode(), "--no-header"),
    "pandas.csv": (text(header="0,1,2").encode(), "--header"),
    "german": (
        ("Größe\n\n" + text(";", point=",")).encode("latin-1"),
        "--delimiter ; --decimal-point , --encoding latin-1 --skip-lines 2",
    ),
    "unicode.txt": (text("\t").encode("utf-16"), "--delimiter tab --encoding utf-16"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it(name):
    content, flags = TEXTS[name]
    Path(name).write_bytes(content)
    run(f"convert -o t.npy {flags}", name)
    assert_same(np.load("t.npy"), ROWS)


@pytest.mark.parametrize("ids", [IDS.tolist(), NAMES])
def test_text_has_ids_and_other_columns(ids):
    frame = pd.DataFrame(ROWS, ids, list("abc")).assign(note='two\nlines, and "quotes"')
    frame.to_csv("t.csv")
    run("convert t.csv --columns c,a --dtype float32 -o s.safetensors --ids", "")
    store = FeatureStore.open("s.safetensors")
    assert store.ids.tolist() == ids
    assert_same(store[ids], ROWS[:, [2, 0]].astype("float32"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2\n3,4\n", "line 1 has numbers.*--no-header"),
        (",a\n0,4\n", "column 1 has no name"),
        ("a,a\n1,2\n", "needs one column named 'a'"),
        ("a,b\n1,2\n\n#N/A,4\n", "line 4.*#N/A"),
        ("a,b\n1,2\n\n3\n", "line 4: Expected 2 columns"),
        ("a,b\n\n1,2\n3,\n", "line 4 has no value in column 'b'"),
        ("a\n1\n\n2\n", "line 3 has no value"),
        ("a;b\n1;2\n", "line 2.*1;2"),
        ('a,b\n1,"2\n3,4\n', "line 2"),
        ("", "Empty"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(content, cause):
    Path("t.csv").write_text(content)
    with pytest.raises(ValueError, match=f"(?s)t.csv: .*{cause}"):
        run("convert t.csv -o t.npy")
    assert not Path("t.npy").exists()


def test_a_late_line_is_named_and_a_cut_archive_is_refused():
    lines = io.StringIO()
    np.savetxt(lines, np.arange(400_000).reshape(-1, 2), delimiter=",", header="a,b", comments="")
    for last, cause in ("x,1", "line 200002"), (",1", "line 200002 has no value"):
        Path("t.csv").write_text(lines.getvalue() + last)
        with pytest.raises(ValueError, match=cause):
            run("convert t.csv -o t.npy")
    Path("t.csv.gz").write_bytes(gzip.compress(text().encode())[:-30])
    with pytest.raises(ValueError, match=r"t\.csv\.gz: "):
        run("convert t.csv.gz -o t.npy")


def test_info_lists_what_a_file_holds():
    found = report("info in/*/t.parquet")
    assert [column["name"] for column in found["columns"]] == ["id", "doc", "embedding"]
    assert (found["shape"], found["converted_bytes"]) == ([40, 3], ROWS.nbytes)
    np.savez("t.npz", x=ROWS, id=IDS)
    assert run("info t.npz")["columns"][1] == {"name": "x", "type": "float64 [40, 3]"}


def test_the_commands_take_a_name_and_an_id_column():
    run("kmeans in/*/* -k 3 -o c.npy --ids doc --labels l.safetensors")
    assert_same(FeatureStore.open("l.safetensors")[NAMES], rowfeed.kmeans(ROWS, 3).labels)
    run("index build in/*/* --name embedding --ids id --spec Flat -o index")
    np.savez("q.npz", embedding=ROWS[:2], id=IDS[:2])
    found = run("index search index q.npz --name embedding -k 1 -o f.npy --recall in/*/* --ids id")
    assert found["recall"] == 1 and np.load("f.npy").ravel().tolist() == [0, 3]
    run("partition in/*/* --ids id --partitions 2 -o parts")
    assert_same(rowfeed.PartitionedStore.open("parts")["rows", IDS], ROWS)
