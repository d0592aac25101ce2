"""Describe a run in a few lines: what its model is, how large, which path its experts take, and its data."""

from typing import Any

import torch

from hf_moe.data.prepare import Data
from hf_moe.kernels.backend import backend_for
from hf_moe.kernels.ops.ffn import why_unfused
from hf_moe.prepare.callbacks.load_balancing import highest_possible_load
from hf_moe.prepare.experts import activation_of
from hf_moe.prepare.sites import Site, StockSite, base_model_of, find_moe
from hf_moe.reports.figures import short_count
from hf_moe.reports.measure import count_parameters
from hf_moe.train.fitting.job import TRAINED
from hf_moe.train.fitting.layout import Placement
from hf_moe.train.fitting.machine import in_gb, in_gib
from hf_moe.train.fitting.sizes import Routed
from hf_moe.train.model.planning import ModelPlan
from hf_moe.train.plan import Execution, Plan

_HEAVY = 0.1


def describe_plan(plan: Plan) -> dict[str, str]:
    """Return the labelled lines with which a run opens."""
    arguments = plan.arguments
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else plan.model.outline.dtype
    return describe_model(plan.model, arguments.device, dtype) | {
        **describe_execution(Execution(plan.compile, plan.fit)),
        "Data": describe_data(plan.data_settings.dataset_name, plan.data),
    }


def describe_execution(execution: Execution) -> dict[str, str]:
    """Return labelled lines about a run's compiling, the place of its experts, its passes and its memory."""
    (compile, fit), job = execution, execution.fit.job
    lines = {"Compile": f"{'on' if compile.on else 'off'}, {compile.reason}"}
    if job.machine.gpu_bytes is not None or fit.layout.streamed_bytes:
        lines["Experts"] = "; ".join(_describe_placement(place) for place in fit.layout.placements)
    lines["Passes"] = fit.passes.description
    if job.sharded_by:
        lines["Memory"] = f"not planned, since {job.sharded_by} shards the model"
    elif fit.refusal:
        lines["Memory"] = f"too little: {fit.refusal}"
    elif job.machine.gpu_bytes is None:
        lines["Memory"] = f"about {in_gb(fit.memory.peak)} at the peak, of {in_gb(job.machine.host_bytes)} available"
    else:
        memory, free = fit.memory, in_gib(job.machine.gpu_bytes)
        lines["Memory"] = f"about {in_gib(memory.peak)} at the peak ({memory.describe()}), of {free} free"
        lines["Memory"] += ", with room for CUDA graphs" if fit.layout.has_graphs else ""
        lines["Memory"] += ", which may be too little" if fit.is_tight else ""
    return lines


def _describe_placement(placement: Placement) -> str:
    model, layers = placement.model, len(placement.model.sizes.expert_layers)
    if model.kind != TRAINED and not layers:
        return f"the {model.role} is on the GPU"
    whose = "" if model.kind == TRAINED else f"the {model.role}'s: "
    if not placement.streamed_layers:
        return f"{whose}all on the GPU"
    streamed = (
        f"{placement.streamed_layers} of {layers} layers stream from the host ({in_gb(placement.streamed_bytes)})"
    )
    return whose + streamed + (f", and {placement.kept_layers} stay on the GPU" if placement.kept_layers else "")


def describe_model(plan: ModelPlan, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Return labelled lines about the model of `plan`, whose experts compute on `device` in `dtype`."""
    model = plan.outline
    sites = find_moe(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    total, active = count_parameters(model)
    shape = f"{len(sites)} layers of {sites[0].num_experts} experts, top-{sites[0].top_k}"
    stored = str(model.dtype).removeprefix("torch.")
    stored += f" with experts in {plan.expert_format}" if plan.expert_format else ""
    lines = {
        "Model": f"{plan.name}: {shape}, {stored}",
        "Parameters": f"{_count(total)} total, {_count(active)} active, {_count(trained)} trained",
    }
    if plan.lora is not None:
        lora = model.active_peft_config
        modules = [lora.target_modules] if isinstance(lora.target_modules, str) else sorted(lora.target_modules or ())
        lines["Adapter"] = f"rank {lora.r} on {', '.join([*modules, *sorted(lora.target_parameters or ())])}"
        lines["Adapter"] += f"; goes on from {plan.starting_adapter.name}" if plan.starting_adapter else ""
    return lines | {"Routers": _describe_routers(model, sites), "Kernels": _path(model, device, dtype)}


def gpu_path(model: Any, dtype: torch.dtype) -> str:
    """Say what the experts of `model` run on in `dtype`, on a GPU that our kernels serve."""
    for site in find_moe(model):
        routed = Routed.of(site)
        obstacle = why_unfused(dtype, routed.hidden, routed.inner)
        if isinstance(site, StockSite) and activation_of(site.experts).formula is None:
            obstacle = obstacle or "the kernels have no formula for its activation"
        if obstacle:
            return f"unfused grouped GEMMs, since {obstacle}"
    return "fused GEMMs"


def _path(model: Any, device: torch.device, dtype: torch.dtype) -> str:
    backend = backend_for(torch.empty(0, device=device))
    if backend == "torch":
        is_emulated = device.type == "cpu" and dtype.itemsize == 2  # Few CPUs multiply in 16 bits.
        advice = " (on most CPUs, --dtype float32 is many times faster)" if is_emulated else ""
        return f"PyTorch on {device}, one expert at a time{advice}"
    return f"{backend} on {torch.cuda.get_device_name(device)}: {gpu_path(model, dtype)}"


def _describe_routers(model: Any, sites: list[Site]) -> str:
    settings = base_model_of(model).base_model.router_loss.settings  # type: ignore[union-attr]
    line = "trained" if any(weight.requires_grad for weight in sites[0].router.parameters()) else "frozen"
    line += "".join(f", {key}={settings[key]:g}" for key in ("load_balancing_coef", "z_loss_coef"))
    if settings["load_balancing_coef"] > _HEAVY:  # gpt-oss is published with 0.9
        line += " (that much balance may outweigh the task; 0.001 to 0.01 is usual)"
    if settings["balance"] != "loss":
        line += f", balance={settings['balance']}"
    return f"{line}; max load runs from 1 (even) to {highest_possible_load(sites):.3g}"


def describe_data(name: str, data: Data) -> str:
    """Return a line about the `data` that was read from `name`."""
    size = "streamed, so rows and tokens are not counted"
    if data.counts is not None:
        rows, tokens, learned = data.counts
        size = f"{rows:,} rows, {_count(tokens)} tokens" + (f" ({_count(learned)} learned)" if learned else "")
        size += f", {data.picture_count:,} pictures" if data.picture_count else ""
    return f"{name}: {size}; {len(data.held_out):,} rows held out"


def _count(number: int) -> str:
    return f"{number:,}" if number < 10**6 else short_count(number)
