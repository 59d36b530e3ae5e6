"""A fetch, from a disk or from other ranks, as a `concurrent.futures.Future`.

A thread that asks for the result waits in the library and completes the future itself. So it needs
no other thread: a callback can wait for a fetch, and a forked child gets an error and does not
hang. One background thread completes the other futures. Another runs all callbacks, so that they
hold up no future.

Waking the background thread costs a small fetch a good part of its time, since the two threads then
hand the GIL back and forth. So a thread that starts to wait first takes the fetch away from it.

Only the public methods of `Future` are used, and only to finish it for `wait` and `as_completed`.
Those methods are Python code, so Ctrl-C inside one can leave its lock held. The outcome is
therefore kept here, under a lock that is taken and released in C.
"""

import atexit
import contextlib
import functools
import itertools
import logging
import math
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from queue import SimpleQueue
from typing import TypeAlias

from . import _threads
from ._arrays import Array
from ._errors import Error
from ._fetch_output import FetchOutput
from ._library import CData, call, check, create, ffi, lib

Callback: TypeAlias = Callable[[futures.Future[Array]], object]

_FLAG = ffi.typeof("int32_t *")
_TAG = ffi.typeof("uint64_t *")
# For how many seconds a waiting thread keeps a fetch from the background thread. The library runs
# signal handlers only in a longer wait, and one of those may need that thread.
_WAIT_ALONE = 0.04


def _is_over(fetch: CData, timeout: float | None) -> bool:
    over = ffi.new(_FLAG)
    call(lib.rowfeed_fetch_wait, fetch, math.inf if timeout is None else max(timeout, 0), over)
    return bool(over[0])


class FetchFuture(futures.Future[Array]):
    """Pending until it is done, so that it can be cancelled at any time."""

    def __init__(self, fetch: CData, output: FetchOutput) -> None:
        super().__init__()
        self._fetch: CData | None = fetch  # None once the future is done
        self._output = output
        self._failure: BaseException | None = None
        self._was_cancelled = False
        # Each with the signal mask of the thread that added it.
        self._callbacks: list[tuple[Callback, Iterable[int]]] = []
        self._lock = threading.RLock()  # a signal handler may use the future too
        self._tag = next(_background.tags)
        if _background.stopped:  # in an exit handler that runs after ours
            self._settle(None)
        else:
            _background.watch(self)

    def _finish(self, tell_waiters: Callable[[], object]) -> None:
        """Called with the lock, once the outcome is recorded."""
        try:
            tell_waiters()
        except futures.InvalidStateError:
            pass  # a signal handler has finished the future in the meantime
        except BaseException:
            # Ctrl-C may have come before it took effect, or after.
            with contextlib.suppress(futures.InvalidStateError, RuntimeError):
                tell_waiters()
            raise
        finally:
            self._fetch = None

    def _settle(self, timeout: float | None, in_background: bool = False) -> bool:
        """Completes the future if the fetch is over within `timeout`, and says whether it was."""
        if (fetch := self._fetch) is None:
            return True
        if not _is_over(fetch, timeout):
            return False
        # On the program's threads, any other exception is a signal handler's, and not the fetch's.
        failures = Exception if in_background else Error
        with self._lock:
            if self._fetch is not None:
                try:
                    self._output.fill(fetch, in_background)
                except failures as error:
                    self._failure = error
                    self._finish(functools.partial(self.set_exception, error))
                else:
                    self._finish(functools.partial(self.set_result, self._output.array))
        return True

    def _wait(self, timeout: float | None) -> bool:
        """`_settle`, but if the fetch is soon over, the background thread does not wake for it."""
        if self._settle(0):
            return True
        alone = _WAIT_ALONE if timeout is None else min(timeout, _WAIT_ALONE)
        try:
            with self._lock:
                if not self._callbacks:
                    _background.unwatch(self)
            if self._settle(alone):
                return True
            _background.watch(self)
        except BaseException:
            _background.watch(self)
            raise
        return self._settle(None if timeout is None else timeout - alone)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._wait(timeout):
            raise futures.TimeoutError
        if self._was_cancelled:
            raise futures.CancelledError
        return self._failure

    def result(self, timeout: float | None = None) -> Array:
        if (failure := self.exception(timeout)) is not None:
            raise failure
        return self._output.rows()

    def done(self) -> bool:
        return self._settle(0)

    def cancelled(self) -> bool:
        return self._was_cancelled

    def cancel(self) -> bool:
        if not self._settle(0):
            with self._lock:
                if (fetch := self._fetch) is not None:
                    self._finish(functools.partial(self._cancel, fetch))
        return self._was_cancelled

    def _cancel(self, fetch: CData) -> None:
        self._was_cancelled = True
        check(lib.rowfeed_fetch_cancel(fetch))
        super().cancel()
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: Callback) -> None:
        if (fetch := self._fetch) is not None:
            _is_over(fetch, 0)  # raises in a forked child, where no callback would ever run
            with self._lock:
                if self._fetch is not None:
                    _background.kept.add(self)
                    self._callbacks.append((fn, signal.pthread_sigmask(signal.SIG_BLOCK, ())))
                    _background.watch(self)  # a waiting thread may have taken it away
                    return
        self._run(fn, Exception)

    def _run(self, callback: Callback, logged: type[BaseException]) -> None:
        try:
            callback(self)
        except logged:
            logging.getLogger("concurrent.futures").exception("a fetch's callback failed")

    def _run_callbacks(self) -> None:
        """Each has the program's signal mask, which the processes that it starts inherit."""
        while self._callbacks:
            callback, mask = self._callbacks.pop(0)
            ours = signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._run(callback, BaseException)
            signal.pthread_sigmask(signal.SIG_SETMASK, ours)


class _Background:
    """The threads that complete futures and run callbacks. They start when first needed."""

    def __init__(self) -> None:
        self.tags = itertools.count()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop)

    def _reset(self) -> None:
        self._starting = threading.Lock()
        self._working = threading.Lock()
        self._calling = threading.Lock()
        self._exiting = False  # no more callbacks start
        self.stopped = False  # no more futures are completed in the background
        self._due: SimpleQueue[FetchFuture] = SimpleQueue()  # done, and with callbacks to run
        self._queue: CData | None = None
        # A future that nobody holds is freed, which cancels its fetch, unless it has callbacks.
        self._pending: dict[int, weakref.ref[FetchFuture]] = {}
        self.kept: set[FetchFuture] = set()

    def watch(self, future: FetchFuture) -> None:
        """Completes the future, and runs its callbacks, once its fetch is over. A second call for
        one future takes the place of the first."""
        if (fetch := future._fetch) is None:
            return
        with self._starting:
            if self._queue is None:
                queue = create("fetch_queue", lib.rowfeed_fetch_queue_new)
                _threads.start("rowfeed-fetches", functools.partial(self._work, queue))
                _threads.start("rowfeed-callbacks", self._call_back)
                self._queue = queue
        self._pending[future._tag] = weakref.ref(future)
        check(lib.rowfeed_fetch_queue_add(self._queue, fetch, future._tag))

    def unwatch(self, future: FetchFuture) -> None:
        """Undoes `watch`: a fetch reports only to its latest queue, and nobody reads this one."""
        if (fetch := future._fetch) is not None:
            unread = create("fetch_queue", lib.rowfeed_fetch_queue_new)
            check(lib.rowfeed_fetch_queue_add(unread, fetch, future._tag))
            self._pending.pop(future._tag, None)

    def _work(self, queue: CData) -> None:
        tag = ffi.new(_TAG)
        found = ffi.new(_FLAG)
        while True:
            check(lib.rowfeed_fetch_queue_take(queue, math.inf, tag, found))
            with self._working:
                if self.stopped:
                    return
                self._complete(tag[0])

    def _complete(self, tag: int) -> None:
        watched = self._pending.pop(tag, None)
        if watched is not None and (future := watched()) is not None:
            future._settle(0, in_background=True)
            if future._callbacks:
                self._due.put(future)
            self.kept.discard(future)

    def _call_back(self) -> None:
        while True:
            future = self._due.get()
            with self._calling:
                if self._exiting:
                    return
                future._run_callbacks()
                del future  # so that its rows can be freed

    def _stop(self) -> None:
        """Waits for a gather or a callback in progress. The interpreter would end its thread in
        the midst of it, which aborts the process if that is inside C++ code."""
        self._exiting = True
        try:
            with self._calling:  # first, since a callback may be waiting for the other thread
                pass
        finally:
            self.stopped = True
        with self._working:
            pass


_background = _Background()
