"""The CUDA driver: loading and launching kernels on torch's current stream, in a few microseconds each."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels.cuda import compiler

C_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float", torch.int32: "int", torch.int64: "i64"}
C_ACTIVATIONS = {"silu": "Silu", "gelu_tanh": "GeluTanh", "gelu": "Gelu", "relu": "Relu", None: "Identity"}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(tensor: Tensor) -> Tensor:
    """Kernels move 16 bytes at a time, and a view into a larger buffer can start anywhere."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def instance(template: str, *arguments: object) -> str:
    """Spell a C++ template's instance, from dtypes, booleans, integers and names."""
    words = (C_TYPES[a] if isinstance(a, torch.dtype) else str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"{template}<{','.join(words)}>"


def architecture(capability: tuple[int, int]) -> str:
    return "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)


class Gpu:
    """One device, as the driver sees it. `gpu(index)` has the one instance."""

    def __init__(self, index: int) -> None:
        compiler.nvrtc_version()  # explains what to install, if anything is missing
        from cuda.bindings import driver

        properties = torch.cuda.get_device_properties(index)
        self.api, self.index = driver, index
        self.capability = (properties.major, properties.minor)
        self.multiprocessors = properties.multi_processor_count
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        self._context_address = int(self._context)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call the driver in this device's context: autograd's threads have none, and others may have another."""
        if int(self.api.cuCtxGetCurrent()[1]) == self._context_address:
            return _checked(function(*arguments))
        _checked(self.api.cuCtxPushCurrent(self._context))
        try:
            return _checked(function(*arguments))
        finally:
            self.api.cuCtxPopCurrent()

    def load(self, defines: dict[str, object], shared_bytes: int) -> Any:
        api = self.api
        module = self.call(api.cuModuleLoadData, compiler.cubin(defines, architecture(self.capability)))
        function = self.call(api.cuModuleGetFunction, module, str(defines["NAME"]).encode())
        if shared_bytes:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call(api.cuFuncSetAttribute, function, limit, max(shared_bytes, Kernel.SMALL_SHARED_BYTES))
        return function

    def launch(self, function: Any, params: bytes, grid: tuple[int, int], threads: int, shared: int, cluster: int) -> None:
        config = _launch_config(self, grid, threads, shared, cluster, torch._C._cuda_getCurrentRawStream(self.index))
        pointer = ctypes.c_char_p(params)
        self.call(self.api.cuLaunchKernelEx, config, function, ctypes.addressof(pointer), 0)

    def tensor_map(self, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
        """Describe 16-bit numbers to TMA, innermost axis first, to be moved in swizzled boxes. Strides are in bytes."""
        api = self.api
        encoded = self.call(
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


gpu = cache(Gpu)


def gpu_of(tensor: Tensor) -> Gpu:
    return gpu(tensor.get_device())


class Kernel:
    """A kernel in csrc/, compiled and loaded when a device first runs it.

    `layout` is its Params struct in the notation of the `struct` module. A call gives those fields in order, with
    tensors, addresses or None for the pointers.
    """

    SMALL_SHARED_BYTES = 64 * 1024  # every kernel may use this much; one that wants more must always want the same

    def __init__(self, name: str, header: str, kernel: str, layout: str, cluster: int = 1) -> None:
        self._params, self._cluster = struct.Struct(layout + "0P"), cluster
        self._functions: dict[Gpu, Any] = {}
        self.defines: dict[str, object] = {
            "NAME": f"hf_moe_{name}",
            "HEADER": f"<{header}>",
            "KERNEL": kernel,
            "PARAMS_BYTES": self._params.size,
        }

    def __call__(self, on: Gpu, blocks: int, threads: int, *fields: object, shared: int = 0, layers: int = 1) -> None:
        if on not in self._functions:
            self._functions[on] = on.load(self.defines, shared)
        if not blocks:
            return
        params = self._params.pack(*[field.data_ptr() if isinstance(field, Tensor) else 0 if field is None else field for field in fields])
        on.launch(self._functions[on], params, (blocks, layers), threads, shared, self._cluster)


@lru_cache(maxsize=1024)
def _launch_config(on: Gpu, grid: tuple[int, int], threads: int, shared: int, cluster: int, stream: int) -> Any:
    api, attributes = on.api, []
    if on.capability >= (9, 0):  # see await_previous_kernel in common.cuh
        attributes.append(early := api.CUlaunchAttribute())
        early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster > 1:
        attributes.append(grouped := api.CUlaunchAttribute())
        grouped.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        grouped.value.clusterDim.x, grouped.value.clusterDim.y, grouped.value.clusterDim.z = cluster, 1, 1
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, api.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver answered {result[0].name} to hf_moe. Run `hf-moe doctor` to test this GPU.")
    return result[-1]
