"""Pairs of an offloaded model and the same model resident."""

import copy

import torch

from hf_moe import offload_experts, prepare_moe, quantize_experts
from tests.prepare.experts.models import adapt, build


def resident(device="cpu", name="qwen3_moe", format="nf4", layers=5, checkpointing=None, compile=False):
    """A prepared model with LoRA, in training mode. On a GPU it is in bfloat16, and so runs on the fused kernels."""
    model = build(name, num_hidden_layers=layers, use_cache=False)
    model = model.to(torch.bfloat16 if device == "cuda" else torch.float32)
    model = adapt(quantize_experts(model, format) if format else model, target_modules=[])
    model.enable_input_require_grads()
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return prepare_moe(model.train(), compile=compile).to(device)


def pair(device="cpu", keep_gib=0, **options):
    """The offloaded model, and the resident one."""
    model = resident(device, **options)
    return offload_experts(copy.deepcopy(model).cpu(), keep_gib).to(device), model


def batch(model, length=24):
    ids = torch.randint(2, 64, (2, length), generator=torch.Generator().manual_seed(2)).to(
        next(model.parameters()).device
    )
    return {"input_ids": ids, "labels": ids}


def step(model, length=24):
    """The loss, and the gradient of each parameter that trains."""
    model.zero_grad()
    (loss := model(**batch(model, length)).loss).backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def are_equal(first, second):
    return len(first) == len(second) > 0 and all(map(torch.equal, first, second))
