"""Interprets Triton kernels, or compiles them for a GPU that is not there to see that they fit its shared memory."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The shared memory that a program may have, by compute capability."""
POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


@contextmanager
def compiling_for(capability):
    """Have each launch compile its kernel for this compute capability, check its shared memory, and run nothing."""

    def compile_instead(kernel, *args, grid, warmup, **kwargs):
        values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
        signature, constants, aligned = {}, {}, {}
        for index, parameter in enumerate(kernel.params):
            name, value = parameter.name, values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[name], constants[name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[name] = POINTERS[value.dtype]
                aligned[index,] = [["tt.divisibility", 16]]
            else:
                signature[name] = "fp32" if isinstance(value, float) else "i32"
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        print(compiled.name, compiled.metadata.shared, "bytes shared")
        assert compiled.metadata.shared <= 1024 * SHARED_KIB[capability]

    with patch.object(triton.JITFunction, "run", compile_instead):
        yield


def mend_interpreter():
    """Work around two faults of Triton's interpreter.

    Triton 3.6 calls int() on a loop's bound, an array of one element, which NumPy no longer allows. And a comparison of
    two scalars is broadcast in their dtype, which Triton 3.9 then refuses as a mask.
    """

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def broadcast(builder, block_type, scalar, original=interpreter.InterpreterBuilder.create_splat):
        is_boolean = scalar.data.dtype == bool
        return original(builder, block_type, interpreter.TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat = patch_tensor, broadcast
