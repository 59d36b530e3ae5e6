"""`rowfeed index`, against Faiss and NumPy."""

import os
import shutil
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rowfeed
from commands import mpirun, refusal, report
from tables import assert_same

RANDOM = np.random.RandomState(0)
TABLE, QUERIES = (RANDOM.standard_normal((n, 8)).astype(np.float32) for n in (600, 31))
IDS = np.arange(600) * 10 + 2**40
BUILD = "index build shards --spec IVF8,SQ8 -o built --ids ids.npy --seed 5 --metric ip"
SEARCH = "index search index q.npy -k 4 --nprobe 2 -o i.npy --distances d.npy"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("shards")
    for i, piece in enumerate(np.split(TABLE, 12)):
        np.save(f"shards/part{i}.npy", piece)
    np.save("q.npy", QUERIES)
    np.save("ids.npy", IDS)
    rowfeed.build_index(TABLE, "IVF8,SQ8", "index", ids=IDS, seed=5, metric="ip")


def assert_found_as_by_faiss(found):
    index = faiss.read_index("index")
    index.nprobe = 2
    distances, ids = index.search(QUERIES, 4)
    assert_same(np.load("i.npy"), ids)
    np.testing.assert_allclose(np.load("d.npy"), distances, rtol=1e-4)
    exact = IDS[np.argsort(-QUERIES @ TABLE.T)[:, :4]]
    recall = np.mean([np.isin(*pair) for pair in zip(exact, ids, strict=True)])
    assert 0 < recall < 1 and found["recall"] == pytest.approx(recall)


def test_build_describe_and_search():
    built, described = report(f"{BUILD} --work-dir new/work"), report("info built")
    assert Path("built").read_bytes() == Path("index").read_bytes() and os.listdir("new/work")
    assert described.items() < built.items()
    expected = {"kind": "index", "spec": "IVF8,SQ8", "metric": "ip", "rows": 600, "dim": 8}
    assert expected.items() < described.items()
    assert_found_as_by_faiss(report(f"{SEARCH} --recall shards --ids ids.npy"))


def test_on_many_ranks():
    assert report(BUILD, on=mpirun(2))["ranks"] == 2
    assert Path("built").read_bytes() == Path("index").read_bytes()
    assert_found_as_by_faiss(report(f"{SEARCH} --recall shards --ids ids.npy", on=mpirun(3)))


def test_without_an_output_the_neighbours_are_printed():
    found = report("index search index q.npy -k 700 --nprobe 8")["neighbours"]
    distances, ids = rowfeed.Index.open("index").search(QUERIES, 600, nprobe=8)
    assert [one["ids"] for one in found] == ids.tolist()
    assert [one["distances"] for one in found] == distances.tolist()


def test_no_queries_and_more_than_a_block():
    index, many = rowfeed.Index.open("index"), np.tile(QUERIES, (300, 1))
    for queries in (many[:0], many):
        np.save("q.npy", queries)
        report(SEARCH)
        assert_same(np.load("i.npy"), index.search(queries, 4, nprobe=2)[1])
    many[8200, 1] = np.nan
    np.save("q.npy", many)
    assert "counting from query 8192: queries[8, 1] is NaN" in refusal(SEARCH)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("index build shards --spec IVF8,PQ3 -o built", "divide"),
        ("index build q.npy --spec Flat -o q.npy", "would overwrite the input"),
        ("index build q.npy --spec Flat -o built --work-dir index", "not a folder"),
        ("index search index q.npy -k 1 -o index", "would overwrite the input"),
        ("index add absent shards", "cannot open absent"),
        ("index search index q.npy -k 1 --rerank shards", "a store with their ids"),
        ("index search index ids.npy -k 1", "need [n, 8]"),
        ("index search q.npy index -k 1", "cannot open q.npy as an index"),
        ("kmeans index -k 1 -o c.npy", "a Faiss index, not a table"),
        ("info cut", "cut short"),
    ],
)
def test_bad_input_is_one_line(line, message):
    Path("cut").write_bytes(Path("index").read_bytes()[:500])
    assert message in refusal(line)


def test_saved_stores_bring_their_ids():
    for i, (rows, ids) in enumerate(zip(np.split(TABLE, 2), np.split(IDS, 2), strict=True)):
        rowfeed.FeatureStore(rows, ids=ids).save(f"s{i}.safetensors")
    stores = "s0.safetensors s1.safetensors"
    report(f"index build {stores} --spec IVF8,SQ8 -o built --seed 5 --metric ip")
    assert Path("built").read_bytes() == Path("index").read_bytes()
    assert_found_as_by_faiss(report(f"{SEARCH} --recall {stores}"))


def test_add_to_a_cosine_index_and_rerank():
    np.save("first.npy", TABLE[:500])
    np.save("first-ids.npy", IDS[:500])
    pq.write_table(pa.table({"id": IDS[500:], "vector": TABLE[500:].tolist()}), "more.parquet")
    report("index build first.npy --ids first-ids.npy --spec IVF8,PQ2x2 --metric cosine -o built")
    shutil.copy("built", "by-ranks")
    added = report("index add built more.parquet --ids id")
    assert {"spec": "L2norm,IVF8,PQ2x2", "metric": "cosine", "rows": 600}.items() < added.items()
    report("index add by-ranks more.parquet --ids id --work-dir work", on=mpirun(2))
    assert Path("by-ranks").read_bytes() == Path("built").read_bytes()

    exact = "--nprobe 8 --rerank shards --candidates 600 --ids ids.npy"
    assert report(f"index search built q.npy -k 4 -o i.npy {exact} --recall shards")["recall"] == 1
    scores = QUERIES @ TABLE.T / np.linalg.norm(TABLE, axis=1)
    assert_same(np.load("i.npy"), IDS[np.argsort(-scores)[:, :4]])
