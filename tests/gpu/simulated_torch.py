"""PyTorch CUDA tensors over the simulated driver's memory.

PyTorch's CUDA cannot start on that driver. But a tensor that it takes through DLPack only has to
say where it is, so such tensors are real, and just the allocator and the streams are stand-ins.
"""

import contextlib
from unittest import mock

import driver as cuda
import numpy as np
import torch

# A tensor reads its DLPack struct when it is freed, which may be after its test.
_STRUCTS = []


class SimulatedTorch:
    def __init__(self):
        self.stream = 0  # the handle of the current one
        self._arrays = {}

    def tensor(self, values, gpu=0, part=...):
        """`values[part]`, as a view of them all. PyTorch cannot index these tensors itself."""
        array = cuda.Array(values, gpu).view(lambda whole: whole[part])
        self._arrays[array.ptr] = array
        _STRUCTS.append(array._tensor)
        return torch.utils.dlpack.from_dlpack(array.__dlpack__())

    def read(self, tensor, stream=None):
        """All the values of which the tensor is the first part."""
        return self._arrays[tensor.data_ptr()].view(lambda whole: whole[...]).read(stream)

    def empty(self, shape, dtype, gpu):
        name = str(dtype).removeprefix("torch.")
        return self.tensor(np.full(shape, 99, name), gpu)


@contextlib.contextmanager
def simulated_torch():
    simulated = SimulatedTorch()
    real_empty = torch.empty
    real_new_empty = torch.Tensor.new_empty

    def empty(shape, *, dtype, device):
        if torch.device(device).type != "cuda":
            return real_empty(shape, dtype=dtype, device=device)
        return simulated.empty(shape, dtype, device.index)

    def new_empty(model, *shape):
        if not model.is_cuda:
            return real_new_empty(model, *shape)
        return simulated.empty(shape, model.dtype, model.get_device())

    with (
        mock.patch.object(torch.cuda, "_lazy_init", lambda: None),
        mock.patch.object(torch.cuda, "is_initialized", lambda: True),
        mock.patch.object(
            torch._C, "_cuda_getCurrentRawStream", lambda _gpu: simulated.stream, create=True
        ),
        mock.patch.object(torch, "empty", empty),
        mock.patch.object(torch.Tensor, "new_empty", new_empty),
    ):
        yield simulated
