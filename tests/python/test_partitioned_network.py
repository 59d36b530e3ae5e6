"""What crosses the network in a fetch, and what a handle or a pickle gives away."""

import contextlib
import pickle
import re
import socket
import threading
import zlib

import numpy as np
import pytest
import rowfeed
import torch.distributed as dist
from partitions import LOOPBACK, assert_error, assert_rows, connect, share
from processes import in_child, run_python
from ranks import on_ranks, raised

ROW = b"a row that nobody else may read."
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Tap:
    """Stands between one caller and a server of the test's own, and keeps what passes."""

    def __init__(self, server):
        self.seen = bytearray()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[server], daemon=True).start()

    def _accept(self, server):
        caller, _ = self._listener.accept()
        callee = socket.create_connection(server.split(":"))
        threading.Thread(target=self._pass, args=[caller, callee], daemon=True).start()
        self._pass(callee, caller)

    def _pass(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                target.sendall(data)


def through(tap, parts, address):
    """`parts` as a worker would have it, but with the tap in place of the server at `address`."""
    body = parts.export()[:-4]
    old, new = (bytes([len(text)]) + text.encode() for text in (address, tap.address))
    assert old in body and len(old) == len(new)
    body = body.replace(old, new)
    return rowfeed.PartitionedStore.from_handle(body + zlib.crc32(body).to_bytes(4, "little"))


@pytest.mark.parametrize("options", [{}, {"encrypt": False}], ids=["default", "clear"])
def test_rows_are_readable_on_the_wire_only_if_encryption_is_turned_off(options):
    def work(comm):
        store = rowfeed.FeatureStore(np.frombuffer(ROW, np.uint8)[None], ids=[comm.rank])
        tables = {"x": (store, [0, 1])}
        parts = rowfeed.PartitionedStore(
            tables, comm, listen=LOOPBACK, map_same_host=False, **options
        )
        addresses = [None, None]
        dist.all_gather_object(addresses, parts.address)
        theirs = addresses[1 - comm.rank]
        tap = Tap(theirs)
        assert through(tap, parts, theirs)["x", [1 - comm.rank]].tobytes() == ROW
        dist.barrier()
        return ROW in tap.seen, HTTP2_PREFACE in tap.seen

    assert on_ranks(2, work) == [(bool(options), bool(options))] * 2


def test_ranks_must_agree_on_encryption_and_none_does_not_turn_it_off():
    def work(comm):
        error = raised(connect, comm, listen=LOOPBACK, encrypt=comm.rank == 0)
        assert_error(error, ValueError, "on for rank 0 and off for rank 1")
        assert_error(raised(connect, comm, encrypt=None), TypeError, "True or False")

    on_ranks(2, work)


def test_a_handle_holds_neither_the_token_nor_a_key():
    parts = rowfeed.PartitionedStore({"x": share("x", 0, 1)}, listen=LOOPBACK)
    handle = parts.export()
    # The handle's first descriptor has the token, in 19 bytes at most, and then the private key.
    with open(f"/proc/self/fd/{parts.descriptors()[0]}", "rb") as file:
        secrets = file.read(50)
    assert len(set(secrets)) > 25
    assert not any(secrets[at : at + 8] in handle for at in range(len(secrets) - 8))
    with pytest.raises(rowfeed.Error) as error:
        rowfeed.PartitionedStore.open(handle)
    assert "handle" in str(error.value) and not re.search(r"RFH|\\x", str(error.value))


class Labelled(rowfeed.PartitionedStore):
    def __init__(self, label):
        super().__init__({"x": share("x", 0, 1)})
        self.label = label


class NamedBook(rowfeed.RangeBook):
    def __init__(self, name):
        super().__init__([0, 4])
        self.name = name


def look(parts, book):
    assert_rows(parts["x", [5]], [5])
    store = rowfeed.FeatureStore(np.arange(4))
    assert rowfeed.PartitionedStore({"x": (store, book)})["x", [3]].tolist() == [3]
    return type(parts), parts.label, type(book), book.name


def test_subclasses_reach_a_spawned_worker_with_their_attributes():
    found = in_child(look, Labelled("train"), NamedBook("four"), method="spawn")
    assert found == (Labelled, "train", NamedBook, "four")


def test_a_plain_pickle_of_a_store_is_refused_and_one_of_a_book_loads_later(tmp_path):
    with pytest.raises(TypeError, match=r"cannot be pickled.*multiprocessing"):
        pickle.dumps(Labelled("train"))
    (tmp_path / "book").write_bytes(pickle.dumps(rowfeed.RangeBook([0, 3, 9])))
    code = "import pickle; print(pickle.load(open(sys.argv[1], 'rb')))"
    assert run_python(code, tmp_path / "book") == "RangeBook([0, 3, 9])"
