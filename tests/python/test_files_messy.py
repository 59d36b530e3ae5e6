"""Files as people save them: the rows of a clean file, or an error with the way out."""

import gzip
import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import rowfeed
import torch
from processes import in_child
from rowfeed import FeatureStore, UnifiedTensor
from table_files import write
from tables import assert_same

TABLE = np.random.RandomState(0).standard_normal((60, 5)).astype(np.float32)
SWAPPED = TABLE.astype(">f4")


def rows_of(source, **options):
    tensor = UnifiedTensor(source, **options)
    return tensor[range(len(tensor))]


def one_file(name, save, table=TABLE):
    def make(folder):
        with open(folder / name, "wb") as file:
            save(file, table)
        return folder / name

    return make


def shards(folder):
    """Twelve in several formats, among notes. Two are empty, with no shape or dtype to go by."""
    pieces = iter(np.split(TABLE, 10))
    for i in range(12):
        path = folder / f"part{i}.{['npy', 'fvecs', 'fbin', 'safetensors'][i % 4]}"
        table = np.array([]) if i == 0 else TABLE[:0] if i == 5 else next(pieces)
        if i in (3, 10):
            np.savez_compressed(path.with_suffix(".npz"), np.asfortranarray(table))
        else:
            write(path, table)
    for note in ("README", "_SUCCESS", "._part1.npy", "part1.npy.crc", "config.json"):
        (folder / note).write_text("no rows")
    return folder


def pattern(folder):
    np.save(shards(folder) / "labels.npy", np.arange(60))
    return folder / "part*"


def listed(folder):
    return [write(folder / "b.npy", TABLE[:7]), write(folder / "a.fbin", TABLE[7:])]


FORMS = {
    "version 3": one_file("t.npy", lambda f, t: np.lib.format.write_array(f, t, (3, 0))),
    "Fortran order": one_file("t.npy", np.save, np.asfortranarray(TABLE)),
    "big-endian": one_file("t.npy", np.save, SWAPPED),
    "upper case": one_file("GRÖSSE 数据 [1].NPY", np.save),
    "no extension": one_file("t", np.savez),
    "wrong extension": one_file("t.npy", np.savez),
    "a star in the name": one_file("*.npy", np.save),
    "not UTF-8": one_file(os.fsdecode(b"gr\xf6\xdfe.npy"), np.save),
    "npz": one_file("t.npz", np.savez, np.asfortranarray(TABLE)),
    "compressed": one_file("t.npz", np.savez_compressed),
    "all at once": one_file("t.NPZ", np.savez_compressed, np.asfortranarray(SWAPPED)),
    "folder": shards,
    "pattern": pattern,
    "list": listed,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_reader_gets_the_clean_rows(form, tmp_path):
    (tmp_path / "in").mkdir()
    source, ids = FORMS[form](tmp_path / "in"), range(60)
    tensor = UnifiedTensor(source)
    assert_same(tensor[ids], TABLE)
    assert_same(
        in_child(lambda handle: UnifiedTensor.from_handle(handle)[ids], tensor.export()), TABLE
    )
    assert_same(FeatureStore(source)[ids], TABLE)
    assert_same(rowfeed.Assigner(source).subset(ids), TABLE)
    found, clean = rowfeed.kmeans(source, 4), rowfeed.kmeans(TABLE, 4)
    assert_same(found.centroids, clean.centroids)
    assert_same(found.predict(source), clean.labels)
    rowfeed.build_index(source, "Flat", tmp_path / "index")
    assert rowfeed.Index.open(tmp_path / "index").search(TABLE, 1)[1].ravel().tolist() == list(ids)
    rowfeed.split_tables({"t": (source, rowfeed.RangeBook([0, 60]))}, tmp_path / "out")
    assert_same(rowfeed.PartitionedStore.open(tmp_path / "out").local("t", ids), TABLE)


def test_float64_clusters_alike_and_a_vector_is_not_guessed_at(tmp_path):
    found = rowfeed.kmeans(write(tmp_path / "wide.npy", TABLE.astype("f8")), 4)
    assert_same(found.centroids, rowfeed.kmeans(TABLE, 4).centroids)
    with pytest.raises(ValueError, match=r"shape \[60\].*reshape it"):
        rowfeed.kmeans(write(tmp_path / "flat.npy", TABLE[:, 0]), 4)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_array_of_each_archive_is_picked_by_name(save, tmp_path):
    for i, piece in enumerate(np.split(TABLE, 3)):
        save(tmp_path / f"{i}.npz", größe=piece, labels=np.arange(20))
    assert_same(rows_of(tmp_path, name="größe"), TABLE)
    assert_same(rows_of([tmp_path / "0.npz", TABLE[20:]], name="größe"), TABLE)
    with pytest.raises(ValueError, match=r'0.npz: .*\["größe", "labels"\].*pass the name of one'):
        rowfeed.kmeans(tmp_path, 2)


def test_an_archive_that_numpy_did_not_write(tmp_path):
    def archive(method):
        with zipfile.ZipFile(tmp_path / f"{method}.zip", "w", method) as file:
            file.write(write(tmp_path / "t.npy", TABLE), "data/T.NPY")
            file.writestr("__MACOSX/data/._T.NPY", "attributes")
        return file.filename

    assert_same(rows_of(archive(zipfile.ZIP_DEFLATED)), TABLE)
    with pytest.raises(ValueError, match="unpack the archive"):
        rows_of(archive(zipfile.ZIP_BZIP2))


def test_a_list_keeps_its_order_but_text_order_is_pointed_out(tmp_path):
    two, ten = (write(tmp_path / f"part{i}.npy", [i]) for i in (2, 10))
    with pytest.warns(RuntimeWarning, match=r"part10.npy is before .*part2.npy; .* their folder"):
        assert rows_of(sorted([two, ten])).tolist() == [10, 2]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert rows_of([two, ten]).tolist() == [2, 10]


def test_a_read_only_folder(tmp_path):
    def read():
        os.chdir(tmp_path)
        if os.getuid() == 0:  # who may write anywhere
            os.setuid(65534)
        assert not os.access(".", os.W_OK)
        store = FeatureStore.open(".")
        with pytest.raises(OSError, match=r"cannot write saved\.safetensors: Permission denied"):
            store.save("saved.safetensors")
        return store[range(60)]

    for path in [*shards(tmp_path).iterdir(), tmp_path]:
        path.chmod(0o555)
    try:
        assert_same(in_child(read), TABLE)
    finally:
        tmp_path.chmod(0o755)


def objects(file, table):
    np.save(file, np.fromiter(table, object, len(table)))


def gzipped(file, table):
    with gzip.open(file, "wb") as packed:
        np.save(packed, table)


FOREIGN = {
    "pickle": (".pkl", "a pickle", lambda file, table: pickle.dump(table, file)),
    "pickle 0": (".npy", "a pickle", lambda file, table: pickle.dump(table, file, 0)),
    "objects": (".npy", "pickled array", objects),
    "csv": (".CSV", "CSV or TSV text", lambda file, _: file.write("a\tb".encode("utf-16"))),
    "spaces": ("", 'text that starts with "1 2"', lambda file, _: file.write(b"1 2\n3 4\n")),
    "gzip": (".npy.gz", "gzip", gzipped),
    "hdf5": (".h5", "an HDF5 file", lambda file, _: file.write(b"\x89HDF\r\n\x1a\n\0\0")),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_the_error_names_the_kind_of_file_and_points_to_convert(kind, tmp_path):
    extension, named, save = FOREIGN[kind]
    with pytest.raises(ValueError, match=f"t{extension}: .*{named}.*`rowfeed convert"):
        rowfeed.kmeans(one_file("t" + extension, save)(tmp_path), 2)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("save", "named"),
    [
        (lambda file, trap: pickle.dump(trap, file), "a pickle"),
        (lambda file, trap: np.save(file, np.array([trap])), "pickled array"),
        (lambda file, trap: np.savez_compressed(file, np.array([trap])), "pickled array"),
        (lambda file, trap: torch.save(trap, file), "a PyTorch file"),
        (lambda f, t: torch.save(t, f, _use_new_zipfile_serialization=False), "a PyTorch file"),
    ],
)
def test_a_pickle_is_never_run(save, named, tmp_path):
    with pytest.raises(ValueError, match=f"{named}.*never loaded"):
        rows_of(one_file("t.npy", save, Trap(tmp_path / "ran"))(tmp_path))
    assert not (tmp_path / "ran").exists()
