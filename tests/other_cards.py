"""Makes a GPU stand in for a card with less shared memory. `pytest --card NAME` calls `imitate`.

The CUDA kernels are compiled to PTX for that card, which the driver translates. So they take its branches, and have
its pipelines. Triton must compile for the GPU that is there: attention takes that card's tiles, and slow tests compile
all Triton kernels for it to see that they fit.
"""

from functools import cache
from typing import NamedTuple

from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.runtime import compiler, driver


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_kib: int
    """The most shared memory that a block may have."""


CARDS = {"rtx": Card((8, 6), 99), "a100": Card((8, 0), 163)}


class HeldGpu(driver.Gpu):
    """A GPU that refuses, as the card would, a kernel that needs more shared memory than the card has."""

    def __init__(self, index, card):
        super().__init__(index)
        assert self.shared_bytes >= 1024 * card.shared_kib, f"This GPU has less shared memory than {card}."
        self.capability, self.shared_bytes = card.capability, 1024 * card.shared_kib

    def load(self, shared_bytes):
        super().load(shared_bytes)
        attribute = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        for source, dynamic in shared_bytes.items():
            static = self._call(self.api.cuFuncGetAttribute, attribute, self._functions[source])
            assert static + dynamic <= self.shared_bytes, f"{source.kernel} needs {static} + {dynamic} bytes."


def imitate(name, patch):
    card = CARDS[name]
    patch.setattr(driver, "gpu", cache(lambda index: HeldGpu(index, card)))
    patch.setattr(compiler, "architecture", lambda capability: "compute_{}{}".format(*capability))
    patch.setitem(GENERATIONS, "sm90", GENERATIONS["sm90"]._replace(runs_on=lambda _: False))
