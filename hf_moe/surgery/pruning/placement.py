"""Where a model is loaded for pruning: on one GPU, on several, or with its experts offloaded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

from hf_moe.prepare.memory import GIB
from hf_moe.prepare.offload import BUFFERS, offload_obstacle
from hf_moe.prepare.quantization import quantized_bytes
from hf_moe.prepare.quantization.modules import expert_weights
from hf_moe.prepare.sites import find_moe
from hf_moe.storage.loading import empty_model
from hf_moe.surgery.pruning.calibration import BATCH_TOKENS, NEXT_BEST, OFFLOADED_BATCH_TOKENS, SAMPLE_TOKENS
from hf_moe.surgery.pruning.cost import MEASURED_TOKENS


def placement_options(
    config: PreTrainedConfig, dtype: torch.dtype | None, expert_format: str | None, gpu_bytes: Sequence[int]
) -> dict[str, Any]:
    """Return the options of `load_moe` that place a model such that there is room to prune it.

    Args:
        config: The model's config.
        dtype: The dtype to compute in, if not the config's.
        expert_format: The format that its experts will have, if they are quantized.
        gpu_bytes: The free memory of each GPU.
    """
    dtype = dtype or config.dtype or (torch.bfloat16 if expert_format else torch.float32)
    outline: Any = empty_model(config).requires_grad_(False).to(dtype)
    layers, shapes = len(find_moe(outline)), [weight.value.shape for weight in expert_weights(outline)]
    plain = sum(map(math.prod, shapes)) * dtype.itemsize
    dense, experts = sum(weight.nbytes for weight in outline.parameters()) - plain, plain
    if expert_format:
        experts = sum(quantized_bytes(shape, expert_format) for shape in shapes)

    # One layer's experts exist twice, while they are dequantized or a size is tried.
    workspace = _activation_bytes(outline, BATCH_TOKENS) + plain // layers
    if dense + experts + workspace <= gpu_bytes[0]:
        return {"device_map": 0}
    if dense + experts <= sum(free - workspace for free in gpu_bytes) or offload_obstacle(outline):
        return {"device_map": "auto"}
    workspace = _activation_bytes(outline, OFFLOADED_BATCH_TOKENS) + (plain + BUFFERS * experts) // layers
    return {"device_map": 0, "offload_experts": True, "keep_gib": max(gpu_bytes[0] - dense - workspace, 0) / GIB}


def _activation_bytes(outline: Any, batch_tokens: int) -> int:
    """Estimate what calibration holds beside the weights, or what measuring the cost does if that is more."""
    sites, embeddings = find_moe(outline), outline.get_input_embeddings().weight
    (vocabulary, hidden), candidates = embeddings.shape, (sites[0].top_k or 1) + NEXT_BEST
    sample = len(sites) * SAMPLE_TOKENS * candidates * (8 + 4 + 4 * candidates)  # An id, a weight and a Gram row
    assignments = 3 * batch_tokens * candidates * hidden * embeddings.itemsize  # Inputs, sorted rows and outputs
    logits = 4 * MEASURED_TOKENS * vocabulary * embeddings.itemsize  # The original's, a trial's, and copies
    return max(sample + assignments, logits)
