"""Parquet, Arrow and Hugging Face's formats, as their own libraries write them."""

import json
import pickle
import shlex
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import rowfeed
from processes import in_child, run_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import assert_same

ROWS = np.random.default_rng(0).normal(size=(60, 6)).astype("float32")
IDS = np.arange(60)[::-1] * 7
NAMES = [f"doc-{i}" for i in IDS]
TABLE = pa.table({"id": IDS, "doc": NAMES, "embedding": list(ROWS)})


def fixed(rows):
    return pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])


def ipc(new, compression=None):
    def write(table, path):
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with new(str(path), table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=7)

    return write


def parquet(**options):
    return lambda table, path: pq.write_table(table, path, **options)


CODECS = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]
WRITERS = {
    "parquet": parquet(),
    **{f"parquet {codec}": parquet(compression=codec, row_group_size=13) for codec in CODECS},
    "parquet v2 pages": parquet(data_page_version="2.0", use_dictionary=False, store_schema=False),
    "file": ipc(pa.ipc.new_file),
    "stream": ipc(pa.ipc.new_stream),
    "file lz4": ipc(pa.ipc.new_file, "lz4"),
    "stream zstd": ipc(pa.ipc.new_stream, "zstd"),
    "pandas": lambda table, path: table.to_pandas().to_parquet(path),
}
IN_PLACE = "file", "stream"
KINDS = "parquet zstd", "file", "stream zstd"


def written(writer, path, table=TABLE):
    WRITERS[writer](table, path)
    return path


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_and_codec_gives_the_rows_and_the_ids(writer, tmp_path):
    path = written(writer, tmp_path / "no extension")
    assert_same(np.asarray(UnifiedTensor(path)), ROWS)
    assert_same(FeatureStore.open(path, ids="id")[IDS[::-2]], ROWS[::-2])
    store = FeatureStore.open(path, name="embedding", ids="doc")
    assert store.ids.tolist() == NAMES
    assert_same(in_child(lambda h: FeatureStore.from_handle(h)[NAMES], store.export()), ROWS)
    place = "file_bytes" if writer in IN_PLACE else "shared_bytes"
    assert store.stats()["file_bytes"] + store.stats()["shared_bytes"] == store.stats()[place] > 0


CUBES = ROWS.reshape(60, 2, 3)
TURNED = pa.fixed_shape_tensor(pa.float32(), [2, 3], permutation=[1, 0])
COLUMNS = {
    "fixed": (fixed(ROWS), ROWS),
    "large": (pa.array(list(ROWS), pa.large_list(pa.float32())), ROWS),
    "nested": (pa.array(CUBES.tolist(), pa.list_(pa.list_(pa.float32()))), CUBES),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(CUBES), CUBES),
    "permuted": (pa.ExtensionArray.from_storage(TURNED, fixed(ROWS)), CUBES.transpose(0, 2, 1)),
    "half": (fixed(ROWS.astype("f2")), ROWS.astype("f2")),
    "bools": (fixed(ROWS > 0), ROWS > 0),
    "plain": (pa.array(IDS.astype("u2")), IDS.astype("u2")),
}


@pytest.mark.parametrize("column", COLUMNS)
def test_each_kind_of_column(column, tmp_path):
    array, expected = COLUMNS[column]
    assert_same(np.asarray(UnifiedTensor(array[5:])), expected[5:])
    for writer in KINDS:
        path = written(writer, tmp_path / writer, pa.table({"a.b": array}))
        assert_same(np.asarray(UnifiedTensor(path)), expected)


@pytest.mark.parametrize("writer", [*KINDS, None])
@pytest.mark.parametrize(
    ("bad", "kind", "cause"),
    [
        (None, pa.list_(pa.float32()), "row 41 has a null"),
        (None, pa.list_(pa.float32(), 2), "row 41 has a null"),
        ([1, None], pa.list_(pa.float32(), 2), "row 41 has a null"),
        ([1], pa.list_(pa.float32()), "row 41 has 1 values, but the rows before it have 2"),
        ([], pa.list_(pa.float32()), "row 41 has 0 values"),
    ],
)
def test_a_null_or_a_ragged_row_is_named(writer, bad, kind, cause, tmp_path):
    table = pa.table({"x": pa.array([[1, 2]] * 41 + [bad] + [[3, 4]] * 9, kind)})
    source = table if writer is None else written(writer, tmp_path / "t", table)
    with pytest.raises(
        ValueError, match=f"{'Table' if writer is None else '/t'}: column 'x': {cause}"
    ):
        UnifiedTensor(source)


def test_the_error_lists_the_columns_where_one_must_be_named(tmp_path):
    path = written("parquet", tmp_path / "t.parquet", TABLE.append_column("other", fixed(-ROWS)))
    with pytest.raises(ValueError, match=r"t.parquet has .*'embedding' \(list.*'other'.*the name"):
        UnifiedTensor(path)
    with pytest.raises(ValueError, match="no column 'key'; its columns are 'id'"):
        FeatureStore(path, name="other", ids="key")
    with pytest.raises(TypeError, match="column 'doc' has type string, but rows must be numbers"):
        UnifiedTensor(path, name="doc")
    with pytest.raises(TypeError, match="but ids are integers or strings"):
        FeatureStore(path, name="other", ids="embedding")
    with pytest.raises(ValueError, match="column 'id': row 1 has a null"):
        FeatureStore(pa.table({"id": ["a", None], "x": [1, 2]}), ids="id")
    assert FeatureStore(pa.table({"id": [5, 6], "x": [1, 2]}), ids="id")[6] == 2


def test_folders_patterns_and_lists_of_any_mix(tmp_path):
    for number, writer in zip([1, 2, 10], KINDS, strict=True):
        (tmp_path / f"day{number}").mkdir()
        start = 20 * KINDS.index(writer)
        written(writer, tmp_path / f"day{number}/part0.arrow", TABLE[start : start + 20])
        written("parquet", tmp_path / f"day{number}/part1.parquet", TABLE[:0])
        (tmp_path / f"day{number}/_SUCCESS").touch()
    listed = [tmp_path / f"day{number}/part0.arrow" for number in (1, 2, 10)]
    folders = [path.parent for path in listed]
    for source in tmp_path / "*/part*", tmp_path / "**", listed, folders:
        assert_same(FeatureStore(source, ids="doc")[NAMES], ROWS)
        assert_same(np.asarray(FeatureStore(source)), ROWS)
    written("parquet", tmp_path / "day10/part1.parquet", pa.table({"embedding": [ROWS[0, :2]]}))
    with pytest.raises(ValueError, match=r"day10/part1.parquet.* 2 values"):
        UnifiedTensor(tmp_path / "*/part*")


def test_a_partitioned_data_set_and_a_joined_copy(tmp_path):
    table = TABLE.append_column("site", pa.array(["a.sh"] * 30 + ["b.old"] * 30))
    pq.write_to_dataset(table, tmp_path / "by site", ["site"])
    assert_same(np.asarray(UnifiedTensor(tmp_path / "by site")), ROWS)
    for name, part in ("part0", TABLE[:9]), ("part1", TABLE[9:]), ("all", TABLE):
        written("parquet", tmp_path / f"{name}.parquet", part)
    with pytest.raises(ValueError, match=r"all\.parquet looks like the other shards joined"):
        UnifiedTensor(tmp_path / "*.parquet")


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table,
        lambda table: table.to_batches()[0],
        lambda table: table.to_reader(11),
        lambda table: table.to_struct_array(),
        lambda table: pa.Table.from_batches(table.to_batches(1)),
        lambda table: [table[:9], table[9:]],
        lambda table: table.to_pandas().set_index(IDS),
        pyarrow.dataset.dataset,
        lambda table: datasets.Dataset(table),
    ],
)
def test_whatever_pyarrow_takes(form):
    assert_same(FeatureStore(form(TABLE), ids="doc")[NAMES], ROWS)
    assert_same(FeatureStore(form(TABLE), name="embedding", ids=IDS)[IDS], ROWS)


def test_a_frame_of_numbers_is_a_matrix_unless_a_column_is_named():
    frame = pd.DataFrame({"a": [1.0, np.nan], "b": [3.0, 4.0]})
    assert UnifiedTensor(frame).shape == (2, 2)
    assert_same(np.asarray(UnifiedTensor(frame, name="a")), frame["a"].to_numpy())
    assert_same(np.asarray(UnifiedTensor(pd.Series(list(ROWS)))), ROWS)


def test_a_hugging_face_folder_and_its_data_set_stay_files(tmp_path):
    saved = datasets.Dataset.from_dict({"doc": NAMES, "embedding": ROWS})
    saved.save_to_disk(tmp_path / "set", num_shards=3)
    loaded = datasets.load_from_disk(tmp_path / "set")
    order = np.arange(60)[::-3]
    shuffled = loaded.shuffle(seed=1)  # which leaves a cache file in the folder
    datasets.DatasetDict(train=saved).save_to_disk(tmp_path / "one")
    for source in tmp_path / "set", tmp_path / "one", loaded, shuffled:
        store = FeatureStore(source, ids="doc")
        store.export()
        assert_same(store[NAMES], ROWS)
        assert (store.stats()["file_bytes"], store.stats()["shared_bytes"]) == (ROWS.nbytes, 0)
    assert_same(np.asarray(UnifiedTensor(loaded.select(order))), ROWS[order])
    assert_same(
        np.asarray(pickle.loads(pickle.dumps(UnifiedTensor(loaded.select(order))))), ROWS[order]
    )

    datasets.DatasetDict(train=saved, test=saved).save_to_disk(tmp_path / "two")
    with pytest.raises(
        ValueError, match=r"splits \['train', 'test'\]; open one, such as .*two/train"
    ):
        UnifiedTensor(tmp_path / "two")
    (tmp_path / "set/state.json").write_text(json.dumps({"_data_files": [{"filename": "../x"}]}))
    with pytest.raises(ValueError, match=r"state\.json: it is damaged"):
        UnifiedTensor(tmp_path / "set")


def test_a_filter_may_have_removed_the_bad_rows_of_a_data_set():
    holey = datasets.Dataset.from_dict({"x": [[1, 2], None, [3], [5, 6]]})
    assert np.asarray(UnifiedTensor(holey.select([3, 0]))).tolist() == [[5, 6], [1, 2]]
    features = datasets.Features({"x": datasets.Array2D((2, 3), "float32")})
    assert_same(
        np.asarray(UnifiedTensor(datasets.Dataset.from_dict({"x": CUBES}, features))), CUBES
    )


def test_small_batches_do_not_use_up_the_shard_limit(tmp_path):
    count = 33_000
    with pa.ipc.new_stream(str(tmp_path / "t.arrow"), pa.schema({"x": pa.int64()})) as writer:
        writer.write_table(pa.table({"x": np.arange(count)}), max_chunksize=1)
    store = FeatureStore.open(tmp_path / "t.arrow")
    for table in store, FeatureStore.from_handle(store.export()), pickle.loads(pickle.dumps(store)):
        assert_same(np.asarray(table), np.arange(count))
        assert table.stats()["file_bytes"] == 8 * count


@pytest.mark.parametrize("writer", [*KINDS, "stream"])
def test_a_file_that_is_cut_or_damaged_is_named(writer, tmp_path):
    whole = written(writer, tmp_path / "whole").read_bytes()
    path = tmp_path / "t.arrow"
    for size in [*range(0, len(whole), 104), len(whole) - 8]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"t\.arrow: "):
            FeatureStore(path)
    refused = 0
    for at in range(0, len(whole), len(whole) // 150):
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            assert len(FeatureStore(path, name="embedding", ids="id")) == 60
        except rowfeed.Error as error:
            assert "t.arrow" in str(error) or "duplicate" in str(error)
            refused += 1
    assert refused > 5


def test_progress_counts_the_rows_and_can_cancel(tmp_path):
    path = written("parquet zstd", tmp_path / "t.parquet")
    heard = []
    FeatureStore(path, progress=lambda *counts: heard.append(counts))
    assert heard == sorted(heard) and (heard[0], heard[-1]) == ((0, 60), (60, 60))
    with pytest.raises(RuntimeError, match="cancelled"):
        UnifiedTensor(path, progress=lambda done, _total: done == 0)


def test_rows_that_do_not_fit_are_refused_with_a_line_that_works(tmp_path):
    name = "-it's $(touch ran).parquet"
    rows = np.zeros((20_000, 1024), "float32")
    with open(tmp_path / name, "wb") as file:
        pq.write_table(pa.table({"id": np.arange(len(rows)), "x": fixed(rows)}), file)
    code = """
        import os
        os.chdir(sys.argv[1])
        try:
            rowfeed.FeatureStore(sys.argv[2], ids="id")
        except MemoryError as error:
            print(str(error).partition("with: ")[2])
    """
    little = {"ROWFEED_FREE_MEMORY_BYTES": str(70 << 20)}
    line = run_python(code, tmp_path, name, env=little)
    assert shlex.split(line)[:2] == ["rowfeed", "convert"]
    subprocess.run(["bash", "-c", f'"$0" -m {line}', sys.executable], cwd=tmp_path, check=True)
    assert FeatureStore.open(tmp_path / "rows.safetensors").shape == rows.shape
    assert not (tmp_path / "ran").exists()


def test_without_pyarrow_the_error_names_the_extra(tmp_path):
    code = """
        sys.modules["pyarrow"] = None
        try:
            rowfeed.UnifiedTensor(sys.argv[1])
        except ValueError as error:
            print(error)
    """
    assert "pip install 'rowfeed[arrow]'" in run_python(code, written("file", tmp_path / "t"))


def test_kmeans_and_indexes_take_a_name_and_an_id_column(tmp_path):
    path = written("parquet", tmp_path / "t.parquet", TABLE.append_column("other", fixed(-ROWS)))
    found = rowfeed.kmeans(path, 4, name="embedding", ids="doc")
    assert_same(found.labels, rowfeed.kmeans(ROWS, 4).labels)
    assert found.ids.tolist() == NAMES
    rowfeed.build_index(path, "Flat", tmp_path / "index", name="embedding", ids="id")
    index = rowfeed.Index.open(tmp_path / "index")
    assert_same(index.search(fixed(ROWS), 1)[1].ravel(), IDS)
    assert index.recall(path, ROWS, name="embedding", ids="id") == 1
    with pytest.raises(TypeError, match="an index holds integers"):
        rowfeed.build_index(path, "Flat", tmp_path / "index", name="embedding", ids="doc")
    copy = shutil.copy(path, tmp_path / "copy")
    with pytest.raises(ValueError, match="holds rows, which the index would replace"):
        rowfeed.build_index(copy, "Flat", copy, name="embedding")
