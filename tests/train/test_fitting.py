"""A run fits itself to the memory that is free, or is refused before it loads a weight."""

import gc
import json
import os
import re
from functools import cache
from pathlib import Path
from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM, GptOssConfig, LlamaConfig, Qwen3Config, Qwen3MoeConfig

from hf_moe import find_moe, quantize_experts
from hf_moe.cli import main, parse
from hf_moe.cli.train import recipe_from
from hf_moe.prepare.memory import GIB
from hf_moe.prepare.offload import kept_layers, offloaded_parameters
from hf_moe.storage.loading import empty_model
from hf_moe.train import run
from hf_moe.train.arguments import training_arguments
from hf_moe.train.fitting import Machine, Sample
from hf_moe.train.fitting.job import FROZEN, REFERENCE, TRAINED
from hf_moe.train.fitting.sizes import ModelSizes
from hf_moe.train.model.planning import plan_model
from hf_moe.train.plan import plan_execution
from hf_moe.train.recipes.recipe import read_recipe
from tests.helpers import random_ids, slow_but, tiny_tokenizer
from tests.ranks import run_ranks
from tests.stock_models import served_types, tiny_stock
from tests.train.commands import IN_WORKSPACE, furnish_stock, interrupt, same_weights, train

pytestmark = IN_WORKSPACE

ADAPTER = "adapter_model.safetensors"
QWEN = {"num_hidden_layers": 48, "head_dim": 128, "dtype": "bfloat16"}  # Its other sizes are the class's defaults.
LAYER = 128 * 3 * 2048 * 768 * (1 / 2 + 4 / 64)  # One layer's experts in NF4, in bytes.
CHATS = [(140 * min(8, 1 + int(Random(row).expovariate(0.4))),) for row in range(256)]


@cache
def qwen(use_peft=True):
    recipe = read_recipe(
        "qwen3-30b" if use_peft else None, {"model_name_or_path": "q"}, dataset_name="", output_dir="o"
    )
    return plan_model(recipe, Qwen3MoeConfig(**QWEN))


def fitted(gpu_gib, host_gib=200, ranks=1, rows=CHATS, model=None, saved_tokens=None, **flags):
    """Fit the shipped recipe for Qwen3-30B to such a machine."""
    flags = {key: str(value) for key, value in flags.items()} | {"use_cpu": "true", "bf16": "true"}
    recipe = read_recipe("qwen3-30b", flags, dataset_name="unread")
    machine, sample = Machine(int(gpu_gib * GIB), int(host_gib * GIB), ranks), Sample(rows, max(rows), 10**5)
    return plan_execution(recipe, model or qwen(), training_arguments(recipe), machine, sample, saved_tokens).fit


def streamed(fit):
    return [placement.streamed_layers for placement in fit.layout.placements]


def test_the_weights_and_the_optimizer_are_counted_to_the_byte():
    dense = 2 * 151936 * 2048 + 2048 + 48 * (2048 * (2 * 4096 + 2 * 512 + 128 + 2) + 2 * 128)
    adapter = 4 * 48 * (128 * (2048 + 1536 + 768 + 2048) + 2 * (2048 + 4096) + 2 * (2048 + 512))
    assert fitted(80).memory[:3] == (48 * LAYER + 2 * dense + 4 * adapter, 4 * adapter, 8 * adapter)


SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings", "tokens", "measured_gib"),
    [
        (Qwen3MoeConfig(**QWEN), "compile=true expert_quantization=nf4", 16384, 32.1),
        (GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16"), "compile=true", 16384, 46.4),
        (LlamaConfig(**SMOL), "compile=false", 8192, 16.8),
        (LlamaConfig(**SMOL), "compile=true", 8192, 10.5),
    ],
    ids=["qwen3-30b", "gpt-oss-20b", "smol", "smol-compiled"],
)
def test_the_estimate_meets_peaks_that_were_measured_on_an_h200(config, settings, tokens, measured_gib):
    is_lora = str(not isinstance(config, LlamaConfig))
    flags = dict(word.split("=") for word in f"{settings} use_cpu=true bf16=true per_device_train_batch_size=1".split())
    flags |= {"model_name_or_path": "m", "use_peft": is_lora, "gradient_checkpointing": is_lora}
    recipe, sample = read_recipe(None, flags, dataset_name="d", output_dir="o"), Sample([(tokens,)], (tokens,), 100)
    _, fit = plan_execution(
        recipe, plan_model(recipe, config), training_arguments(recipe), Machine(139 * GIB, 0), sample
    )
    assert fit.memory.peak / GIB == pytest.approx(measured_gib, rel=0.05)


def test_a_smaller_card_streams_more_and_still_takes_an_update_in_one_pass():
    fits = {gib: fitted(gib) for gib in (80, 22, 16, 11)}
    layers = [streamed(fit)[0] for fit in fits.values()]
    assert layers[0] == 0 < layers[1] < layers[2] < layers[3] <= 48
    assert fits[80].keep_gib(TRAINED) is None
    assert fits[22].layout.has_graphs and layers[1] <= 16  # More would not hide behind the forward pass.
    for gib, fit in fits.items():
        assert fit.memory.peak < gib * GIB and not fit.is_tight and not fit.refusal
        assert sum(sum(update) <= fit.passes.most_tokens for update in fit.job.lengths.updates) >= 0.9 * 128
        if (keep_gib := fit.keep_gib(TRAINED)) is not None:
            assert len(kept_layers([LAYER] * 48, keep_gib)) == 48 - streamed(fit)[0]


def test_long_passes_leave_the_card_to_the_experts_and_send_their_inputs_to_the_host():
    fit = fitted(22, rows=[(2048,)])
    assert fit.passes.most_tokens >= 16384 and 0 < streamed(fit)[0] <= 14


def test_the_recipe_may_offload_all_or_nothing():
    assert fitted(80, offload_experts=True).keep_gib(TRAINED) == 0
    resident = fitted(23, offload_experts=False)
    assert streamed(resident) == [0] and resident.passes.most_tokens < fitted(23).passes.most_tokens
    assert re.search(
        r"needs about 2\d.\d GiB.*11.0 GiB are free.*remove offload_e", fitted(11, offload_experts=False).refusal
    )


def test_a_refusal_gives_the_figures_and_what_would_help():
    assert re.search(r"about [67].\d GiB.*even with its experts offloaded.*5.0 GiB are free", fitted(5).refusal)
    assert "lower max_length (a micro-batch has up to 90,000 tokens)" in fitted(11, rows=[*CHATS, (90_000,)]).refusal
    assert "set gradient_checkpointing" in fitted(11, rows=[(8000,)], gradient_checkpointing=False).refusal
    assert "train an adapter (use_peft)" in fitted(80, model=qwen(use_peft=False)).refusal
    assert "cannot be offloaded, since torch_compile takes" in fitted(11, torch_compile=True).refusal
    with pytest.raises(ValueError, match=r"cannot move the 108.0 GiB of experts, since they train.*use_peft"):
        fitted(80, model=qwen(use_peft=False), offload_experts=True)
    with pytest.raises(ValueError, match="since expert_parallel_size shards them"):
        fitted(80, expert_parallel_size=2, offload_experts=True)


def test_the_host_limits_what_streams_and_each_rank_has_its_own_copy():
    assert 0 < fitted(22, host_gib=2.5).layout.streamed_bytes < 2.5 * GIB < fitted(22).layout.streamed_bytes
    assert not fitted(11, host_gib=20).refusal
    assert re.search(r"2\d.\d GB of the host's.*each of 2 ranks, and 21.5 GB are", fitted(11, 20, ranks=2).refusal)


def test_rollouts_count_their_cache_and_stream_as_little_as_they_can():
    options = {"task": "grpo", "reward_funcs": "think_format_reward", "per_device_train_batch_size": 8}
    short, long = (fitted(80, rows=[(64,)], max_completion_length=new, **options) for new in (1984, 4032))
    assert long.memory.peak - short.memory.peak == pytest.approx(64 * 2048 * 48 * 2 * 512 * 2, rel=0.1)
    assert streamed(fitted(24, rows=[(64,)], max_completion_length=128, **options)) == [0]


def test_a_teacher_counts_and_is_offloaded_before_its_student():
    Qwen3MoeConfig(**QWEN).save_pretrained("teacher")
    Qwen3Config(num_hidden_layers=2, dtype="bfloat16").save_pretrained("dense_teacher")
    options = {"task": "distill", "teacher_model_name_or_path": "teacher", "teacher_expert_quantization": "nf4"}
    student, teacher = streamed(fit := fitted(32, **options))
    assert student == 0 < teacher and fit.keep_gib(FROZEN) is not None
    dense = fitted(80, task="distill", teacher_model_name_or_path="dense_teacher").memory.weights
    assert dense - fitted(80).memory.weights == 2 * empty_model(Qwen3Config(num_hidden_layers=2)).num_parameters()


def test_the_reference_of_a_model_that_trains_in_full_can_stream():
    fit = fitted(500, host_gib=500, rows=[(400, 400)], model=qwen(use_peft=False), task="dpo")
    assert fit.keep_gib(TRAINED) is None and fit.keep_gib(REFERENCE) is not None and not fit.refusal


def test_a_saved_limit_is_kept_if_it_still_fits():
    assert fitted(80, saved_tokens=2000).passes.most_tokens == 2000
    assert fitted(11, rows=[(4096,)], saved_tokens=32768).passes.most_tokens < 32768


def as_if_free(monkeypatch, gpu_bytes, host_bytes=10**11):
    monkeypatch.setattr(Machine, "of", lambda device: Machine(gpu_bytes, host_bytes))


def test_a_run_that_cannot_fit_loads_and_writes_nothing(monkeypatch, capsys):
    monkeypatch.setattr(run, "load_model", lambda *_, **__: pytest.fail("the model was loaded"))
    as_if_free(monkeypatch, None, host_bytes=1000)
    with pytest.raises(SystemExit, match=r"error: this run needs about .* of the host's memory") as refusal:
        train()
    assert "\n" not in str(refusal.value) and not Path("out").exists()
    train("--dry_run")
    assert "Memory      too little: this run needs" in capsys.readouterr().out
    monkeypatch.setattr(Machine, "of", lambda device: Machine(None, 1000, swap_bytes=10**9))
    train("--dry_run")
    assert "too little" not in capsys.readouterr().out


def test_a_run_that_is_resumed_on_a_small_card_offloads_and_learns_the_same(monkeypatch, capsys):
    furnish_stock(num_hidden_layers=4)
    flags = ["--use_peft", "--max_steps=3", "--gradient_accumulation_steps=2", "--compile=false"]
    train(*flags, "--output_dir=resident")
    interrupt(monkeypatch, *flags, at_step=2)
    models, load = [], run.load_model
    monkeypatch.setattr(run, "load_model", lambda *a, **k: models.append(load(*a, **k)) or models[0])
    as_if_free(monkeypatch, GIB // 4)
    train(*flags)
    shown = capsys.readouterr().out
    assert "4 of 4 layers stream from the host" in shown
    assert "2,048 tokens, as before the run was stopped" in shown
    assert len(offloaded_parameters(models[0])) == 4 * 2
    assert same_weights("out", "resident", ADAPTER)


def train_beside_a_small_card(folder):
    os.chdir(folder)
    flags = ["--use_peft", "--max_steps=2", "--compile=false"]
    train(*flags, "--output_dir=resident")
    Machine.of = lambda device: Machine([80 * GIB, GIB // 4][torch.distributed.get_rank()], 10**11, 2)
    trainer = run.run_recipe(recipe_from(parse(["train", "recipe.yaml", *flags])))
    return len(offloaded_parameters(trainer.model))


@pytest.mark.slow
def test_all_ranks_take_the_plan_of_the_poorest_and_learn_the_same():
    furnish_stock(num_hidden_layers=4)
    assert run_ranks(2, train_beside_a_small_card, Path.cwd()) == [4 * 2, 4 * 2]
    assert same_weights("out", "resident", ADAPTER)


@pytest.mark.gpu
@pytest.mark.parametrize(("cap_gib", "streams"), [(12, False), (4.5, True)])
def test_the_planned_peak_is_within_a_tenth_of_the_real_one(cap_gib, streams, capsys):
    with torch.device("cuda"):
        config = Qwen3MoeConfig(**QWEN | {"num_hidden_layers": 8, "vocab_size": 32768})
        quantize_experts(AutoModelForCausalLM.from_config(config), "nf4").save_pretrained("qwen")
    gc.collect()
    tiny_tokenizer().save_pretrained("qwen")
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"{row} and so on. " * 400}) + "\n" for row in range(40)))
    flags = "--model_name_or_path qwen --dataset_name rows.jsonl --output_dir fitted --row_length 512 --max_steps 3"
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction((before + cap_gib * GIB) / total)
    try:
        main(["train", "qwen3-30b", *flags.split(), "--max_eval_samples", "2", "--save_strategy", "no"])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    shown, real = capsys.readouterr().out, (torch.cuda.max_memory_allocated() - before) / GIB
    print(shown, f"The real peak was {real:.2f} GiB.")
    assert ("stream from the host" in shown) == streams
    assert float(re.search(r"about ([\d.]+) GiB at the peak", shown)[1]) == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("name", slow_but(served_types(), "gemma4_text", "nemotron_h"))
def test_every_family_is_measured(name):
    model = tiny_stock(name)
    sizes = ModelSizes.of(empty_model(model.config))
    assert sizes.nbytes == sum(weight.nbytes for weight in model.parameters())
    assert sum(block.routed is not None for block in sizes.blocks) == len({site.block for site in find_moe(model)})
    assert all(block.outputs or block.routed for block in sizes.blocks)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "gemma4_text", "nemotron_h"])
def test_the_cache_is_as_large_as_counted(name):
    model = tiny_stock(name)
    cache = model(random_ids(rows=1, length=1), use_cache=True).past_key_values
    tensors = [getattr(layer, part, None) for layer in cache.layers for part in ("keys", "values")]
    cached = sum(tensor.numel() for tensor in tensors if tensor is not None)
    assert sum(block.cached_values for block in ModelSizes.of(model).blocks) == cached > 0
