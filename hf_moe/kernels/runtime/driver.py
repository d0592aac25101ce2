"""Loads and launches kernels through the CUDA driver, by way of cuda-bindings."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from hf_moe.compat.cuda import current_raw_stream
from hf_moe.kernels.runtime import compiler

SMALL_SHARED_BYTES = 64 * 1024  # every kernel may use this much; one that wants more must always want the same


class Geometry(NamedTuple):
    blocks: int
    threads: int = 256
    layers: int = 1
    """The grid's second axis."""
    shared_bytes: int = 0
    cluster: int = 1


class Gpu:
    """One device, as the driver sees it. `gpu(index)` returns its only instance."""

    def __init__(self, index: int) -> None:
        compiler.nvrtc_version()  # explains what to install, if anything is missing
        from cuda.bindings import driver

        properties: Any = torch.cuda.get_device_properties(index)
        self.api, self.index = driver, index
        self.capability = (properties.major, properties.minor)
        self.multiprocessors = properties.multi_processor_count
        self.shared_bytes = properties.shared_memory_per_block_optin
        self._functions: dict[compiler.Source, Any] = {}
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        self._context_address = int(self._context)

    def stream(self) -> int:
        return current_raw_stream(self.index)

    def load(self, shared_bytes: dict[compiler.Source, int]) -> None:
        """Load these kernels, each with its bytes of dynamic shared memory. New ones are compiled in parallel."""
        api, new = self.api, [source for source in shared_bytes if source not in self._functions]
        if not new:
            return
        with ThreadPoolExecutor() as pool:
            binaries = pool.map(partial(compiler.binary, architecture=compiler.architecture(self.capability)), new)
        for source, binary in zip(new, binaries, strict=True):
            module = self._call(api.cuModuleLoadData, binary)
            function = self._call(api.cuModuleGetFunction, module, source.name.encode())
            if shared_bytes[source]:
                limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call(api.cuFuncSetAttribute, function, limit, max(shared_bytes[source], SMALL_SHARED_BYTES))
            self._functions[source] = function

    def prepare(self, source: compiler.Source, geometry: Geometry, params: int, stream: int) -> tuple[Any, ...]:
        """Return the arguments of one launch, for `launch`. `params` is the address of a pointer to the parameters."""
        api, attributes = self.api, []
        if self.capability >= (9, 0):  # see await_previous_grid in common.cuh
            attributes.append(early := api.CUlaunchAttribute())
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if geometry.cluster > 1:
            attributes.append(grouped := api.CUlaunchAttribute())
            grouped.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            grouped.value.clusterDim.x, grouped.value.clusterDim.y, grouped.value.clusterDim.z = geometry.cluster, 1, 1
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry.blocks, geometry.layers, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
        config.sharedMemBytes, config.hStream = geometry.shared_bytes, api.CUstream(stream)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config, self._functions[source], params, 0

    def launch(self, prepared: list[tuple[Any, ...]]) -> None:
        self._in_context(lambda: [_checked(self.api.cuLaunchKernelEx(*arguments)) for arguments in prepared])

    def tensor_map(self, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
        """Describe 16-bit numbers to TMA, innermost axis first, to be moved in swizzled boxes. Strides are in bytes."""
        api = self.api
        encoded = self._call(
            api.cuTensorMapEncodeTiled,
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            [api.cuuint64_t(size) for size in sizes],
            [api.cuuint64_t(stride) for stride in strides],
            [api.cuuint32_t(size) for size in box],
            [api.cuuint32_t(1) for _ in box],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)

    def allocate_pinned(self, nbytes: int) -> int | None:
        """Return the address of new host memory that every GPU can read directly, or None if none can be pinned."""
        flags = self.api.CU_MEMHOSTALLOC_PORTABLE | self.api.CU_MEMHOSTALLOC_DEVICEMAP
        status, address = self._in_context(self.api.cuMemHostAlloc, nbytes, flags)
        return None if status else int(address)

    def free_pinned(self, address: int) -> None:
        self._call(self.api.cuMemFreeHost, address)

    def address_of_pinned(self, address: int) -> int:
        """Return the address at which this device's kernels see the pinned host memory at `address`."""
        return int(self._call(self.api.cuMemHostGetDevicePointer, address, 0))

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return _checked(self._in_context(function, *arguments))

    def _in_context(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call `function` in this device's context. Autograd's threads have none, and others may have another."""
        _, current = self.api.cuCtxGetCurrent()
        if int(current) == self._context_address:
            return function(*arguments)
        _checked(self.api.cuCtxSetCurrent(self._context))
        try:
            return function(*arguments)
        finally:
            if int(current) or self.index:  # to torch no context means device 0, so that one can stay
                self.api.cuCtxSetCurrent(current)


gpu = cache(Gpu)


def _checked(result: tuple[Any, ...]) -> Any:
    """Take what cuda-bindings returns, a status and then any value. Raise on an error, or return the value."""
    if status := result[0]:
        raise RuntimeError(f"The CUDA driver answered {status.name} to hf_moe. Run `hf-moe doctor` to test this GPU.")
    return result[-1]
