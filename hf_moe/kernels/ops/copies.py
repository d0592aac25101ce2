"""Copying many tensors in one launch. For the host, each of torch's copies takes about as long as that launch."""

from collections.abc import Sequence

from torch import Tensor

from hf_moe.compat.compiler import unobserved
from hf_moe.kernels.backend import backend_for
from hf_moe.kernels.cuda import copies
from hf_moe.kernels.runtime import driver
from hf_moe.kernels.runtime.layouts import conformed, layouts_of
from hf_moe.kernels.runtime.program import Program


class Copier:
    """Copies into tensors that have the layouts of those that it is made `like`. Autograd sees nothing of it."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._layouts = layouts_of(like)
        self._program = None
        if len({tensor.device for tensor in like}) == 1 and backend_for(like[0]) != "torch":
            sizes = [_memory(tensor).nbytes for tensor in like]
            self._program = Program(driver.gpu(like[0].device.index), copies.copy(sizes))

    def __call__(self, targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
        """Copy each source into its target, which has its shape and device. None stands for zeros."""
        self.run(targets, conformed(sources, self._layouts))

    def run(self, targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
        """Copy sources that are known to have the dtypes and strides of their targets."""
        with unobserved():
            if self._program is None:
                _copy_one_by_one(targets, sources)
            else:
                addresses = [0 if source is None else source.data_ptr() for source in sources]
                self._program.run((*map(Tensor.data_ptr, targets), *addresses))


def _copy_one_by_one(targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if source is None:
            _memory(target).zero_()
        else:
            _memory(target).copy_(_memory(source))


def _memory(tensor: Tensor) -> Tensor:
    """Return the stretch of memory that `tensor` covers. An expanded tensor, such as a mask, is written through it."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
