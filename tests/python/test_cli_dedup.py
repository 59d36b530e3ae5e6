"""`rowfeed dedup`, alone and under a launcher."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rowfeed
from commands import mpirun, refusal, report
from tables import assert_same

TABLE = np.random.RandomState(0).standard_normal((300, 4)).astype(np.float32)
NAMES = np.array([f"doc-é{i}" for i in range(300)])
KEEP = rowfeed.duplicates(TABLE, 0.95)
KEPT = np.unique(KEEP)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("t.npy", TABLE)


def save_parquet(ids):
    pq.write_table(pa.table({"id": ids, "embedding": list(TABLE)}), "t.parquet")


def test_it_saves_the_kept_rows_and_reports_nearby_thresholds():
    found = report("dedup t.npy --threshold 0.95 -o kept.npy --keep keep.npy")
    assert_same(np.load("kept.npy"), KEPT)
    assert_same(np.load("keep.npy"), KEEP)
    assert (found["kept"], found["dropped"]) == (len(KEPT), 300 - len(KEPT))
    assert found["other_thresholds"] == [
        {"threshold": one, "dropped": 300 - len(np.unique(rowfeed.duplicates(TABLE, one)))}
        for one in (0.93, 0.94, 0.96, 0.97)
    ]


def test_ids_come_from_a_column_or_a_saved_store():
    save_parquet(NAMES)
    Path("kept.txt").touch(0o640)
    report("dedup t.parquet --ids id --threshold 0.95 -o kept.txt")
    assert Path("kept.txt").read_text().splitlines() == NAMES[KEPT].tolist()
    assert os.stat("kept.txt").st_mode & 0o777 == 0o640

    rowfeed.FeatureStore(TABLE, ids=NAMES.tolist()).save("names.safetensors")
    report("dedup names.safetensors --threshold 0.95 -o kept.npy")
    assert np.load("kept.npy").tolist() == NAMES[KEPT].tolist()

    numbers = 10**12 - 7 * np.arange(300)
    rowfeed.FeatureStore(TABLE, ids=numbers).save("numbers.safetensors")
    report("dedup numbers.safetensors --threshold 0.95 -o kept.parquet")
    assert_same(pq.read_table("kept.parquet")["id"].to_numpy(), numbers[KEPT])


def test_ranks_give_the_bytes_and_the_report_of_one_process():
    line = "dedup t.npy --metric l2 --threshold 0.8 --clusters 20 --other-thresholds 0.5"
    found = report(line, "--keep", "keep.npy", on=mpirun(3))
    survey = rowfeed.survey_duplicates(TABLE, 0.8, [0.5], metric="l2", clusters=20)
    assert_same(np.load("keep.npy"), survey.keep)
    assert found["ranks"] == 3
    assert found["other_thresholds"] == [{"threshold": 0.5, "dropped": survey.other_dropped[0]}]


def test_what_could_not_be_saved_is_refused():
    assert "must end with .npy or" in refusal("dedup t.npy --threshold 0.95 -o kept.csv")
    assert "would overwrite the input" in refusal("dedup t.npy --threshold 0.95 -o t.npy")
    line = "dedup t.parquet --ids id --threshold 0.95 -o kept.txt"
    save_parquet(["two\nlines", *NAMES[1:]])
    assert "cannot hold the id 'two" in refusal(line)
    save_parquet(np.arange(300) // 2)
    assert "without --ids" in refusal(line)
    assert sorted(os.listdir()) == ["t.npy", "t.parquet"]
