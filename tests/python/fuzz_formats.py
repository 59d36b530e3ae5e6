"""Fuzzes the readers that are written in Python, as src/fuzz does the library's own.

Usage: fuzz_formats.py SECONDS [NAME]. Each target whose name contains NAME gets seeded mutations of
good files for that much processor time. It may refuse one, but only with a `rowfeed.Error` that is
not about memory, and within STALL_SECONDS. What it accepts is then read.
"""

import io
import json
import random
import signal
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import rowfeed
import torch
from rowfeed._formats.text import TextFile, TextOptions

STALL_SECONDS = 20
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)
TELLING_BYTES = [0, 1, 0x7F, 0x80, 0xFF, *b',"\n\r-.9[{']


def mutated(data, choices):
    data = bytearray(data)
    for _ in range(choices.choice([1, 1, 2, 4])):
        at = choices.randrange(len(data) + 1)
        length = choices.choice([1, 1, 2, 4, 8, 32])
        match choices.randrange(5):
            case 0:
                data[at : at + 1] = [choices.randrange(256)]
            case 1:
                data[at : at + length] = [choices.choice(TELLING_BYTES)] * length
            case 2:
                del data[at : at + length]
            case 3:
                data[at:at] = choices.randbytes(length)
            case 4:
                source = choices.randrange(len(data) + 1)
                data[at : at + length] = data[source : source + length]
    return bytes(data)


def read_some(path, **options):
    store = rowfeed.FeatureStore.open(path, **options)
    if len(store) > 0 and np.prod(store.shape[1:]) < 1 << 20:
        rowfeed.UnifiedTensor(store)[[0, len(store) - 1]]


def pytorch_files(folder):
    """Yields each seed with its target. Here the zip's checksums are made right again."""
    rows = torch.from_numpy(ROWS)
    for saved in rows, rows.T, torch.nn.Parameter(rows.bfloat16()), {"a": [rows[1:, ::2]]}:
        torch.save(saved, whole := io.BytesIO())
        with zipfile.ZipFile(whole) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}

        def with_pickle(pickled, members=members):
            with zipfile.ZipFile(folder / "t.pt", "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, pickled if name.endswith("data.pkl") else data)
            read_some(folder / "t.pt")

        yield members["archive/data.pkl"], with_pickle

    def as_file(data):
        (folder / "t.pt").write_bytes(data)
        read_some(folder / "t.pt")

    yield whole.getvalue(), as_file


def arrow_files(folder):
    """Arrow files, alone and in the folder of a Hugging Face data set."""

    def as_file(data):
        (folder / "t.arrow").write_bytes(data)
        read_some(folder / "t.arrow", name="x", ids="id")

    fixed = pa.FixedSizeListArray.from_arrays(ROWS.ravel(), 4)
    for rows, ids, writer in [
        (fixed, np.arange(6), pa.ipc.new_file),
        (pa.array(list(ROWS)), list("abcdef"), pa.ipc.new_stream),
    ]:
        table = pa.table({"x": rows, "id": ids})
        with writer(whole := io.BytesIO(), table.schema) as file:
            file.write_table(table, max_chunksize=4)
        yield whole.getvalue(), as_file

    (data_set := folder / "set").mkdir()
    (data_set / "data.arrow").write_bytes(whole.getvalue())
    (data_set / "dataset_info.json").write_text("{}")

    def as_state(data):
        (data_set / "state.json").write_bytes(data)
        read_some(data_set, name="x")

    yield json.dumps({"_data_files": [{"filename": "data.arrow"}]}).encode(), as_state


def text_files(folder):
    for text, options, ids in [
        (b'id,a,b\r\n"x,1",1.5,2\r\n\r\ny,-3e2,4\r\n', TextOptions(), "id"),
        (b"1;2,5\n3;4\n", TextOptions(delimiter=";", decimal_point=",", header=False), None),
        (b"id,a\n7,1\n9,2\n", TextOptions(dtype="int32"), "id"),
    ]:

        def as_file(data, options=options, ids=ids):
            (folder / "t.csv").write_bytes(data)
            list(TextFile(str(folder / "t.csv"), options, ids).blocks())

        yield text, as_file


TARGETS = [pytorch_files, arrow_files, text_files]


def fuzz(target, goes_on):
    """Runs while `goes_on(inputs)`, and returns the counts of inputs and of those refused."""
    choices = random.Random(0)
    inputs = 0
    refused = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seeds = list(target(Path(folder)))
        for seed, read in seeds:
            read(seed)
        while goes_on(inputs):
            seed, read = choices.choice(seeds)
            data = mutated(seed, choices)
            inputs += 1
            try:
                read(data)
            except Exception as error:
                is_refusal = isinstance(error, rowfeed.Error) and "MemoryError" not in repr(error)
                assert is_refusal and not isinstance(error, MemoryError), f"the input was {data!r}"
                refused += 1
    return inputs, refused


def main(seconds, name=""):
    for target in (target for target in TARGETS if name in target.__name__):
        end = time.process_time() + float(seconds)

        def goes_on(_inputs, end=end):
            signal.alarm(STALL_SECONDS)
            return time.process_time() < end

        inputs, refused = fuzz(target, goes_on)
        print(f"{target.__name__}: {inputs} inputs, {refused} refused, no finding", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
