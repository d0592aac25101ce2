"""`generate` under `prepare_moe(compile=True)` gives the tokens that it gives without."""

import copy

import pytest
import torch
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model

from hf_moe import offload_experts, prepare_moe, quantize_experts, record_routing
from hf_moe.kernels import decoding
from hf_moe.prepare.compiling import decoding_cache, decoding_modules, decoding_steps, generation
from hf_moe.prepare.compiling.decoding_prompts import prefill_distinct
from tests.helpers import slow_but
from tests.prepare.experts.models import adapt, build, shake
from tests.stock_models import tiny_stock


@pytest.fixture(autouse=True)
def _serve_the_cpu_too(monkeypatch):
    """The CPU has no graphs, but runs the same cache and the same attention."""
    monkeypatch.setattr(generation, "SERVED_DEVICES", ("cuda", "cpu"))


def tokens(model, count=12, rows=(0, 1), **settings):
    ids = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]], device=model.device)[list(rows)]
    limits = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return model.generate(input_ids=ids, attention_mask=(ids > 0).long(), **limits | settings)


def pair(model, device):
    plain = prepare_moe(model.to(device).eval())
    return prepare_moe(copy.deepcopy(plain), compile=True), plain


def steps_of(model):
    return model.get_compiled_call.__self__.steps


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3", "gpt2"])
def test_one_cache_and_one_graph_serve_call_after_call(device, name):
    compiled, plain = pair(adapt(build(name, **{"sliding_window": 4} if name == "gpt_oss" else {})), device)
    assert torch.equal(tokens(compiled), tokens(plain))
    steps, graphs = steps_of(compiled), dict(steps_of(compiled).graphs)
    assert steps.cache.get_seq_length() == 16 and any(graphs.values()) == (device == "cuda")
    assert torch.equal(tokens(compiled, 20), tokens(plain, 20))
    assert steps_of(compiled) is steps and steps.graphs == graphs


HYBRIDS = {
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4},
    "lfm2_moe": {},
}
WINDOWS = {"gpt_oss": {"sliding_window": 4}}


@pytest.mark.parametrize("name", ["qwen3_moe", *HYBRIDS])
def test_rollouts_in_training_mode_equal_those_of_transformers(device, name, monkeypatch):
    monkeypatch.setattr(decoding_cache, "LEAST_CAPACITY", 8)
    stock = tiny_stock(name, num_key_value_heads=2, **HYBRIDS.get(name, {}))
    stock = adapt(stock, target_modules=["q_proj"]).to(device).eval()
    compiled = prepare_moe(copy.deepcopy(stock), compile=True).train()
    expected = tokens(stock, 30)
    for count, capacity in [(30, 36), (30, 36), (6, 16), (30, 36)]:
        assert torch.equal(tokens(compiled, count), expected[:, : 5 + count])
        assert steps_of(compiled).cache.capacity == capacity
    assert sum(map(bool, steps_of(compiled).graphs.values())) == (3 if device == "cuda" else 0)


@pytest.mark.parametrize("name", slow_but(["qwen3_moe", "gpt_oss", *HYBRIDS], "qwen3_5_moe_text"))
def test_a_prompt_that_several_rows_continue_is_run_once(device, name):
    compiled, plain = pair(tiny_stock(name, **HYBRIDS.get(name, {}), **WINDOWS.get(name, {})), device)
    rows, results = [], []
    compiled.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    for model in (compiled, compiled, plain):
        with record_routing(model) as routing:
            results.append((tokens(model, rows=[1, 0, 0, 1, 0]), routing.experts))
    assert rows[:2] == [2, 5]
    assert all(torch.equal(ours, theirs) for result in results for ours, theirs in zip(result, results[2], strict=True))


@pytest.mark.parametrize("pictures", [torch.rand(2, 3), {"image": torch.rand(2, 3)}, [torch.rand(3)] * 2])
def test_rows_with_one_text_and_pictures_of_their_own_are_all_run(pictures):
    ids = torch.ones((2, 3), dtype=torch.long)
    assert prefill_distinct(lambda ids, _: len(ids), ids, {"pictures": pictures}, None) == 2


def test_a_cache_that_is_in_the_way_of_training_is_freed_and_made_anew(device, monkeypatch):
    compiled, plain = pair(build("mixtral"), device)
    for is_short in (False, True):
        monkeypatch.setattr(decoding_steps.Steps, "_is_short_of_memory", lambda _, is_short=is_short: is_short)
        assert torch.equal(tokens(compiled), tokens(plain))
        assert steps_of(compiled).cache.nbytes == 2 * 2 * (2 * 256 * 64 * 4)  # layers, keys and values, their bytes
        compiled(torch.ones((1, 4), dtype=torch.long, device=device))
        assert (steps_of(compiled).cache is None) == is_short
    assert torch.equal(tokens(compiled), tokens(plain))
    assert steps_of(copy.deepcopy(compiled)) is None


@pytest.mark.parametrize("name", slow_but(["qwen3_moe", "gpt_oss", "olmoe", *HYBRIDS], "qwen3_moe"))
def test_fused_modules_round_as_the_stock_ones_do(name, monkeypatch):
    model = adapt(tiny_stock(name, **HYBRIDS.get(name, {})).bfloat16(), target_modules=["q_proj"]).eval()
    for key, weight in model.named_parameters():
        if "norm" in key:
            weight.detach().normal_()
    ids, used = torch.tensor([[5], [9]]), set()
    inputs = {"input_ids": ids, "position_ids": ids, "use_cache": False}
    expected, forwards = model(**inputs).logits, decoding_modules.fused_forwards(model)
    for module, forward in forwards.items():
        module.forward = forward
    model(**inputs)  # This one tries the rotary function.
    monkeypatch.setattr(decoding, "_implementation", lambda _: Spy(used))
    assert torch.equal(model(**inputs).logits, expected)
    assert used == {"rms_norm", "add_low_rank"} | (set() if name in ("gpt_oss", "nemotron_h") else {"rotate"})


class Spy:
    def __init__(self, used):
        self.used = used

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(decoding.reference, name)


def test_a_norm_that_computes_something_else_is_left_alone():
    class OutsideRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return x / (x.float().square().mean(-1, keepdim=True).sqrt() + self.eps).to(x.dtype) * self.weight

    usual, other = torch.nn.RMSNorm(64, 1e-6), OutsideRMSNorm(64, 1e-6)
    assert list(decoding_modules.fused_forwards(torch.nn.Sequential(usual, other))) == [usual]


@pytest.mark.parametrize("rows", [[0], [0, 1] * 4], ids=["read in place", "streamed"])
def test_offloaded_experts_generate_the_same_by_graph(device, rows):
    compiled, plain = pair(adapt(quantize_experts(build("mixtral"), "nf4")), device)
    offload_experts(compiled).to(device)
    for _ in range(2):
        assert torch.equal(tokens(compiled, rows=rows), tokens(plain, rows=rows))
    assert any(steps_of(compiled).graphs.values()) == (device == "cuda")


def test_the_cache_follows_the_tokens_that_are_made_and_not_the_budget(device):
    compiled, plain = pair(build("mixtral"), device)
    expected = tokens(plain)
    stop = [lambda ids, _scores: torch.full((len(ids),), ids.shape[1] >= 17, device=ids.device)]
    assert torch.equal(tokens(compiled, 32768, stopping_criteria=stop), expected)
    assert steps_of(compiled).cache.layers[0].keys.shape[2] == 256


def test_a_change_of_the_model_shows_in_the_next_call(device):
    models = pair(adapt(quantize_experts(build("mixtral"), "nf4")), device)
    before = tokens(models[0])
    with models[0].disable_adapter(), models[1].disable_adapter():
        without = tokens(models[0])
        assert torch.equal(without, tokens(models[1])) and not torch.equal(without, before)
    assert torch.equal(tokens(models[0]), before)
    for model in models:  # as an optimiser does
        torch._foreach_mul_([p.data for name, p in shake(model).named_parameters() if "lora_B" in name], -3)
    assert torch.equal(*map(tokens, models))


@pytest.mark.parametrize(
    "settings", [{"num_beams": 2}, {"return_dict_in_generate": True}, {"use_cache": False}], ids=str
)
def test_other_ways_of_generating_keep_their_own_cache(settings):
    compiled, plain = pair(build("mixtral"), "cpu")
    assert torch.equal(tokens(compiled, **settings)[0], tokens(plain, **settings)[0])
    assert steps_of(compiled) is None


@pytest.mark.parametrize("config", [PromptTuningConfig, PrefixTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_learned_prompt_keeps_transformers_own_cache(config):
    compiled, plain = pair(get_peft_model(build("mixtral"), config(task_type="CAUSAL_LM", num_virtual_tokens=3)), "cpu")
    assert torch.equal(tokens(compiled), tokens(plain))


def test_rows_with_one_prompt_may_take_different_adapters():
    model = adapt(build("mixtral"), target_modules=["q_proj"], target_parameters=[], task_type="CAUSAL_LM")
    ours, theirs = (tokens(each, rows=[1, 1], adapter_names=["default", "__base__"]) for each in pair(model, "cpu"))
    assert torch.equal(ours, theirs) and not torch.equal(*ours)


@pytest.mark.gpu
def test_a_large_batch_in_bfloat16_gives_the_logits_of_plain_steps():
    model = quantize_experts(build("qwen3_moe", num_experts=32, num_experts_per_tok=8).bfloat16(), "nf4")
    compiled, plain = pair(adapt(model, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]), "cuda")
    script, steps = torch.randint(2, 64, (40, 17), device="cuda"), []

    def follow_the_script(ids, logits):
        steps.append(logits.clone())
        return torch.zeros_like(logits).scatter_(1, script[:, ids.shape[1], None], 1.0)

    for each in (compiled, plain):
        tokens(each, rows=[0, 1] * 20, min_new_tokens=0, logits_processor=[follow_the_script])
    ours, theirs = torch.stack(steps).chunk(2)
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    assert errors.quantile(0.75) < 0.03  # Where a near tie in a router falls the other way, they differ by more.
    assert any(steps_of(compiled).graphs.values())


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_not_captured():
    compiled, plain = pair(build("mixtral"), "cuda")
    compiled.lm_head.register_forward_pre_hook(lambda _, inputs: inputs if inputs[0].isfinite().all() else None)
    with pytest.warns(UserWarning, match="without a CUDA graph.*test_generation.py"):
        assert torch.equal(tokens(compiled), tokens(plain))
