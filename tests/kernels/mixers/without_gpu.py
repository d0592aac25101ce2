"""Run the Triton kernels without a GPU. Triton chooses between its two modes at import, so each needs a process.

TRITON_INTERPRET=1 python -m tests.kernels.mixers.without_gpu      checks their results, in NumPy and float16
python -m tests.kernels.mixers.without_gpu 80 90                   compiles them for these compute capabilities
"""

import sys
from functools import partial
from unittest.mock import patch

import torch
import triton

from hf_moe.kernels.mixers import convolution, recurrence
from hf_moe.kernels.mixers.triton import verification
from tests.kernels.mixers import cases
from tests.kernels.triton_without_gpu import compiling_for, mend_interpreter


def interpret():
    mend_interpreter()
    torch.manual_seed(0)
    for delta_rule, shape in [(True, (2, 130, 2, 1, 128, 128)), (False, (1, 70, 6, 2, 128, 64))]:
        cases.check_recurrence("cpu", torch.float16, shape, delta_rule)
        cases.check_recurrence_steps("cpu", torch.float16, (2, 2, *shape[2:]), delta_rule)
    for delta_rule in (True, False):
        cases.check_stretches("cpu", torch.float16, (1, 1, 64, 64), delta_rule)
    for taps, bias_and_silu in [(4, True), (3, False)]:
        cases.check_conv("cpu", torch.float16, (2, 37, 136, taps), bias_and_silu, bias_and_silu, packed=True)
        cases.check_conv_steps("cpu", torch.float16, (2, 4, 136, taps), bias_and_silu, bias_and_silu)


def launch_every_kernel():
    for delta_rule, shape in [(True, (1, 1, 32, 16, 128, 128)), (False, (1, 1, 64, 8, 128, 64))]:
        inputs = cases.recurrence_inputs("cpu", torch.bfloat16, *shape)
        cases.with_gradients(partial(recurrence.linear_attention, delta_rule=delta_rule), inputs)
        recurrence.linear_attention_step(**inputs, delta_rule=delta_rule)
    inputs = cases.conv_inputs("cpu", torch.bfloat16, 1, 1, 8192, 4, bias=True)
    cases.with_gradients(partial(convolution.causal_conv, silu=True, seq_idx=cases.borders(1, 1, "cpu")), inputs)
    convolution.causal_conv_step(**inputs, silu=True, state=torch.zeros(1, 8192, 4, dtype=torch.bfloat16))


if __name__ == "__main__":
    convolution.runs_on_triton = recurrence.runs_on_triton = lambda _: True
    if triton.knobs.runtime.interpret:
        interpret()
    for capability in sys.argv[1:]:
        with compiling_for(int(capability)), patch.object(verification, "verify"):
            launch_every_kernel()
