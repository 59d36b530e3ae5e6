"""Three ranks that are threads of this process, and share GPU 0."""

import threading
from concurrent.futures import ThreadPoolExecutor

import driver as cuda
import numpy as np
import rowfeed
from rowfeed._comm_engine import Engine


class ThreadEngine(Engine):
    """All ranks' messages pass through the host, so that each may use the host or the GPU."""

    gpu = 0

    def __init__(self, rank, barrier, board):
        self.rank, self.world_size, self.barrier, self.board = rank, len(board), barrier, board
        self.calls_on_gpu = 0

    def share(self, value):
        self.board[self.rank] = value
        self.barrier.wait(60)
        everyones = list(self.board)
        self.barrier.wait(60)
        return everyones

    def sum(self, values):
        values[:] = sum(self.share(np.frombuffer(values, np.int64).copy())).tobytes()

    def all_gather(self, mine, everyones):
        everyones[:] = b"".join(self.share(bytes(mine)))

    def all_to_all(self, send, send_bytes, receive, receive_bytes):
        parts = np.split(np.frombuffer(bytes(send), np.uint8), np.cumsum(send_bytes))
        receive[:] = b"".join(theirs[self.rank].tobytes() for theirs in self.share(parts))

    def all_to_all_on_gpu(self, send, send_bytes, receive, receive_bytes, stream):
        self.calls_on_gpu += 1
        sent, received = np.empty(sum(send_bytes), "u1"), np.empty(sum(receive_bytes), "u1")
        with cuda.on(0):
            cuda.call("cuCtxSynchronize")
            cuda.call("cuMemcpyDtoH_v2", sent.ctypes.data, send, sent.size)
            self.all_to_all(sent, send_bytes, memoryview(received), receive_bytes)
            cuda.call("cuMemcpyHtoD_v2", receive, received.ctypes.data, received.size)
            cuda.call("cuCtxSynchronize")


def on_threads(function):
    barrier, board = threading.Barrier(3), [None] * 3
    engines = [ThreadEngine(rank, barrier, board) for rank in range(3)]

    def run(engine):
        try:
            return function(rowfeed.Communicator._from_engine(engine), engine)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(3) as pool:
        errors = [future.exception() for future in [pool.submit(run, one) for one in engines]]
    # A rank that fails breaks the barrier, which the others report as a lost peer.
    for error in sorted(filter(None, errors), key=lambda one: isinstance(one, ConnectionError)):
        raise error
