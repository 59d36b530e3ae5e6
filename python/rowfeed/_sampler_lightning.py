"""What Lightning needs of a sampler: to be a `DistributedSampler`, and to start where it stands."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

# Epochs that follow a shortened one are numbered from here, apart from the ordinary ones.
_IRREGULAR_EPOCHS = 2**31


def apparent_class(kind: type) -> type:
    """`kind`, or once PyTorch is imported, a subclass that is also a `DistributedSampler`.

    Trainers split any other sampler over the ranks again. A real base class would make every
    program that imports rowfeed import PyTorch.
    """
    base = getattr(sys.modules.get("torch.utils.data"), "DistributedSampler", None)
    return kind if base is None else _with_base(kind, base)


@functools.cache
def _with_base(kind: type, base: type) -> type:
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__new__": lambda _class, *arguments, **options: kind(*arguments, **options),
        "__len__": getattr(kind, "__len__", None),  # an endless sampler must not gain the base's
    }
    return type(kind.__name__, (kind, base), members)


class Training:
    """Where a Lightning fit stands.

    Lightning resumes its counts and not its loader, and with workers it reads the loader before it
    calls `set_epoch`. So each pass takes its place from these counts.
    """

    def __init__(self, trainer: Any, in_epoch: bool) -> None:
        self.in_epoch = in_epoch  # false while the loader is being set up
        fit_loop = trainer.fit_loop
        self._progress = fit_loop.epoch_loop.batch_progress
        self._batches_per_epoch = max(fit_loop._combined_loader.limits or [math.inf])
        progress = self._progress.state_dict()
        restarting = fit_loop.epoch_loop.restarting
        # `estimated_stepping_batches` starts the loader before the loops are restored.
        if loops := trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
            progress = loops["fit_loop"]["epoch_loop.batch_progress"]
            epochs = loops["fit_loop"]["epoch_progress"]["current"]
            restarting = epochs["started"] != epochs["processed"] or trainer.max_steps != -1
        current = progress["current"]
        finished = progress["is_last_batch"] and current["processed"] == current["ready"]
        self.batches: int = progress["total"]["processed"]
        # After a checkpoint from a validation, `restarting` is over before the first batch is read.
        self._step: int = current["processed"] if (restarting or in_epoch) and not finished else 0

    def place(self, steps: int) -> tuple[int, int]:
        """The epoch and the step of the next batch, for a loader of that many batches.

        Lightning's own epoch number gains one when a run that `max_steps` ended is resumed, so
        this counts batches.
        """
        step = self._step % steps
        before = self.batches - step
        per_epoch = int(min(steps, self._batches_per_epoch))
        if before % per_epoch:
            return _IRREGULAR_EPOCHS + before, step
        return before // per_epoch, step

    def batch_counter(self) -> Callable[[], int]:
        """Counts the batches that are trained on from now."""
        total = self._progress.total
        first = self.batches
        return lambda: max(int(total.processed) - first, 0)
