"""Training under `prepare_moe(compile=True)` follows the uncompiled model."""

import copy
import math
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from hf_moe import find_moe, prepare_moe, quantize_experts, use_kernels
from hf_moe.kernels.ops import fused
from hf_moe.prepare.compiling import block_graphs, blocks, forgo_block_graphs, split_graphs
from hf_moe.prepare.sites import base_model_of
from hf_moe.prepare.sites.blocks import BlockCall
from tests.kernels.cases import assert_near, change_hopper
from tests.kernels.dry_run import dry_run
from tests.prepare.experts.models import adapt, build, lora_config, results, shake


@pytest.fixture(autouse=True)
def _fresh_compiler(request, monkeypatch):
    """On a CPU, tracing is what is ours. Generating its code would take minutes."""
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(block_graphs, "HOST_TIME_OVER_LAUNCH_TIME", math.inf)  # No test depends on a timing.
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(blocks, "inductor", torch._dynamo.lookup_backend("aot_eager"))


def compilations(model):
    assert not counters["graph_break"], list(counters["graph_break"])
    return base_model_of(model).base_model.moe_observer.blocks.functions


def is_graphed(function):
    return any(shape.shared or shape.own for shape in function.graphs.shapes.values())


def pair(name, device, format=None, checkpointing=True):
    """The compiled model and the plain one."""
    model = build(name, num_hidden_layers=3)
    model.config.use_cache = False
    model = adapt(
        quantize_experts(model, format) if format else model, target_modules=[] if name == "gpt2" else ["q_proj"]
    )
    model.enable_input_require_grads()  # or the first block would differ from the others
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = prepare_moe(model.to(device).train(), load_balancing_coef=0.5)
    return prepare_moe(copy.deepcopy(model), compile=True), model


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))


def train(model, rows, folder):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 20, "optim": "sgd"}
    settings |= {
        "learning_rate": 0.02,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": model.device.type == "cpu",
    }
    arguments = TrainingArguments(folder, gradient_checkpointing=True, disable_tqdm=True, **settings)
    (trainer := Trainer(model, arguments, padded, rows, callbacks=[seen := Gradients()])).train()
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history[:20]])
    return {"losses": losses, **dict(enumerate(seen.steps))}


ON_GPU = partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("device", "name", "format"),
    [("cpu", "qwen3_moe", "nf4"), ON_GPU("cuda", "qwen3_moe", "nf4"), ON_GPU("cuda", "gpt2", None)],
)
@pytest.mark.slow
def test_twenty_trainer_steps_follow_the_uncompiled_model(device, name, format, tmp_path):
    rows = [{"input_ids": torch.randint(2, 64, (int(length),)).tolist()} for length in torch.randint(12, 18, (80,))]
    models = pair(name, device, format)
    runs = [train(model, rows, tmp_path) for model in models]
    assert len(runs[0]) == 21
    assert_near(*runs, 2e-3)
    assert 1 <= len(compilations(models[0])) <= 4
    assert any(is_graphed(function) for function in compilations(models[0])) == (device == "cuda")


@pytest.mark.parametrize("short", [True, False])
@pytest.mark.parametrize(("name", "checkpointing"), [("mixtral", True), ("gpt2", False)])
def test_all_blocks_share_one_graph(device, name, checkpointing, short, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_GRAPHED_TOKENS", 8192 if short else 0)
    compiled, plain = pair(name, device, checkpointing=checkpointing)
    for _ in range(3):
        assert_near(results(compiled), results(plain), 1e-4)
    (function,) = compilations(compiled)
    assert is_graphed(function) == (short and device == "cuda")


@pytest.mark.gpu
def test_blocks_under_hooks_for_saved_tensors_are_not_checkpointed_unasked():
    compiled, plain = pair("gpt2", "cuda", checkpointing=False)
    for _ in range(3):
        with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            assert_near(results(compiled), results(plain), 1e-4)
    assert not any(is_graphed(function) for function in compilations(compiled))


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_can_forgo_its_graphs(checkpointing):
    compiled, plain = pair("gpt2", "cuda", checkpointing=checkpointing)
    forgo_block_graphs(compiled)
    for _ in range(3):
        assert_near(results(compiled), results(plain), 1e-4)
    assert not any(is_graphed(function) for function in compilations(compiled))


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory_costs_only_its_graph(monkeypatch):
    def launch(self, *arguments):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**42, device="cuda")
        return backward(self, *arguments)

    compiled, plain = pair("gpt2", "cuda")
    backward = block_graphs.LaunchedPasses.backward
    monkeypatch.setattr(block_graphs.LaunchedPasses, "backward", launch)
    for _ in range(3):
        assert_near(results(compiled), results(plain), 1e-4)
    (function,) = compilations(compiled)
    assert not is_graphed(function) and all(shape.is_short_of_memory for shape in function.graphs.shapes.values())


@pytest.mark.gpu
def test_a_block_that_writes_to_a_buffer_gets_no_graph():
    def count(norm, *_):
        norm.calls += 1

    compiled, _ = pair("gpt2", "cuda", checkpointing=False)
    norms = [block.ln_1 for block in base_model_of(compiled).base_model.h]
    for norm in norms:
        norm.register_buffer("calls", torch.zeros(1, device="cuda"))
        norm.register_forward_hook(count)
    for _ in range(4):
        results(compiled)
    assert [norm.calls.item() for norm in norms] == [4, 4]


def test_a_second_derivative_is_refused():
    compiled, ids = pair("mixtral", "cpu")[0], torch.arange(2, 18).view(2, 8)
    trained = [parameter for parameter in compiled.parameters() if parameter.requires_grad]
    with pytest.raises(RuntimeError, match="no second derivative.*compile=False"):
        torch.autograd.grad(compiled(input_ids=ids, labels=ids).loss, trained, create_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "format"), [("qwen3_moe", "nf4"), ("gpt_oss", None)])
def test_graphed_steps_on_the_fused_kernels_repeat_the_first(name, format):
    compiled, plain = pair(name, "cuda", format)

    def step(model):
        with torch.autocast("cuda", torch.bfloat16):
            return results(model)

    first, *replayed = [step(compiled) for _ in range(3)]
    assert_near(first, step(plain), 0.5)  # a few tokens route otherwise in bfloat16
    for later in replayed:
        assert_near(later, first, 0.01)
    assert all(is_graphed(function) for function in compilations(compiled))


def batch_of(*lengths, device="cpu"):
    batch = padded([{"input_ids": torch.randint(2, 64, (length,)).tolist()} for length in lengths])
    return {name: value.to(device) for name, value in batch.items()}


def loss_and_gradients(model, batch, **options):
    model.zero_grad()
    output = model(**batch, **options)
    output.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return output, {"loss": output.loss.detach(), **gradients}


@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_padded_batches_of_any_size_take_one_compilation_and_return_their_router_logits(device, name):
    compiled, plain = pair(name, device)
    for lengths in [(9, 5), (40, 31, 50), (7, 7), (64,), (3, 12)]:
        batch = batch_of(*lengths, device=device)
        (output, actual), (reference, expected) = (
            loss_and_gradients(model, batch, output_router_logits=True) for model in (compiled, plain)
        )
        assert_near(actual, expected, 1e-3)
        assert_near(*(dict(enumerate(result.router_logits)) for result in (output, reference)), 1e-3)
    assert len(compilations(compiled)) == (2 if name == "gpt_oss" else 1)  # It has two kinds of block.


@pytest.mark.gpu
def test_blocks_share_a_graph_until_a_shape_has_recurred_often(monkeypatch):
    monkeypatch.setattr(block_graphs, "PASSES_BEFORE_OWN_GRAPHS", 3)
    compiled, plain = pair("qwen3_moe", "cuda")
    shared_graphs, own_graphs = [], []
    for lengths in [(9, 5), (50, 40), (11, 2), (20, 30)]:
        batch = batch_of(*lengths, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert_near(*(loss_and_gradients(model, batch)[1] for model in (compiled, plain)), 0.5)
        (function,) = compilations(compiled)
        shared_graphs.append([bool(shape.shared) for shape in function.graphs.shapes.values()])
        own_graphs.append([len(shape.own) for shape in function.graphs.shapes.values()])
    assert own_graphs == [[0], [0, 0], [0, 0], [3, 0]]
    assert shared_graphs == [[False], [False, True], [True, True], [True, True]]


@pytest.mark.gpu
def test_shared_graphs_that_lose_to_the_host_are_dropped_and_change_no_bit(monkeypatch):
    monkeypatch.setattr(block_graphs, "PASSES_BEFORE_OWN_GRAPHS", 3)
    gradients = {}
    for host_is_slow in (False, True):
        monkeypatch.setattr(block_graphs, "HOST_TIME_OVER_LAUNCH_TIME", math.inf if host_is_slow else 0.0)
        torch.manual_seed(0)
        model, _ = pair("qwen3_moe", "cuda")
        batches = [batch_of(*lengths, device="cuda") for lengths in [(9, 5), (50, 40), (50, 40), (50, 40)]]
        with torch.autocast("cuda", torch.bfloat16):
            gradients[host_is_slow] = [loss_and_gradients(model, batch)[1] for batch in batches]
        (function,) = compilations(model)
        _, longer = function.graphs.shapes.values()
        assert bool(longer.shared) == host_is_slow and len(longer.own) == 3
    torch.testing.assert_close(gradients[False], gradients[True], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "dtype", "in_place"), [("nf4", "float32", 4), (None, "bfloat16", 2), (None, "float32", 0)]
)
def test_shared_graphs_read_frozen_experts_in_place_unless_they_are_cast(format, dtype, in_place, monkeypatch):
    change_hopper(monkeypatch, runs_dense_lora=lambda _: True)  # Attention's LoRA then takes the experts' GEMM too.
    batches, gradients = [batch_of(*lengths, device="cuda") for lengths in [(9, 5), (50, 40), (60, 30)]], []
    for most_shapes in (0, 64):
        monkeypatch.setattr(block_graphs, "MOST_SHAPES", most_shapes)
        model = pair("qwen3_moe", "cuda", format)[0].to(getattr(torch, dtype))
        with torch.autocast("cuda", torch.bfloat16):
            gradients.append([loss_and_gradients(model, batch)[1] for batch in batches])
    (function,) = compilations(model)
    assert is_graphed(function) and len(function.graphs._in_place) == in_place
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_the_experts_say_which_addresses_they_read_in_both_passes(monkeypatch):
    model, read = pair("qwen3_moe", "cpu", "nf4")[0], []
    monkeypatch.setattr(block_graphs.BlockGraphs, "for_call", lambda self, inputs: read.append(both(self, inputs)))

    def both(graphs, inputs):
        return split_graphs.addresses_read_by_experts(lambda: graphs._rehearse(inputs))

    with dry_run("sm90"), torch.autocast("cpu", torch.bfloat16):
        results(model)
    for site, addresses in zip(find_moe(model), read, strict=True):
        assert {weight.data_ptr() for weight in site.experts.parameters()} <= addresses


def test_lora_on_attention_is_padded_and_fused(monkeypatch):
    graphs = []
    monkeypatch.setattr(blocks, "inductor", lambda graph, _: graphs.append(graph) or graph)
    compiled, plain = pair("mixtral", "cpu")
    assert_near(results(compiled), results(plain), 1e-4)
    paddings = [node.args[1] for node in graphs[0].graph.nodes if node.target is torch.constant_pad_nd]
    assert paddings == [(0, 0, 0, 4), (0, 4)]
    assert [node.target for node in graphs[0].graph.nodes].count(torch.ops.hf_moe.lora_linear.default) == 1


def test_a_fused_lora_layer_follows_a_scale_that_changes():
    compiled, plain = pair("mixtral", "cpu")
    for factor in (1.0, 0.5, 3.0):
        for model in (compiled, plain):
            for block in base_model_of(model).base_model.layers:
                block.self_attn.q_proj.set_scale("default", factor)
        assert_near(results(compiled), results(plain), 1e-4)


@pytest.mark.gpu
def test_experts_that_wait_for_the_gpu_train_without_graphs():
    compiled, plain = pair("mixtral", "cuda")
    with use_kernels("torch"):
        for _ in range(3):
            assert_near(results(compiled), results(plain), 1e-4)
    assert not any(map(is_graphed, compilations(compiled)))


def transposed_in_memory(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


SAVED_TENSOR_HOOKS = {
    "none": nullcontext,
    "copying": partial(save_on_cpu, pin_memory=True),
    "transposing": partial(saved_tensors_hooks, transposed_in_memory, lambda same: same),
}


@pytest.mark.parametrize("hooks", SAVED_TENSOR_HOOKS)
@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
def test_a_recomputation_repeats_the_first_choices(device, name, hooks):
    """The routers change their minds between the passes."""
    ids = torch.randint(2, 64, (2, 16), device=device)

    def gradients(model, saving):
        model.zero_grad()
        with saving():
            loss = model(input_ids=ids, labels=ids).loss
        for site in find_moe(model):
            site.router.weight.data.neg_()
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}

    compiled, plain = pair(name, device)
    for _ in range(3):
        assert_near(gradients(compiled, SAVED_TENSOR_HOOKS[hooks]), gradients(plain, nullcontext), 1e-4)


def test_hooks_for_saved_tensors_get_only_the_inputs_of_a_checkpointed_block(device):
    compiled, _ = pair("gpt2", device)
    ids, saved = torch.randint(2, 64, (2, 16), device=device), []
    experts = find_moe(compiled)[0].experts
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        compiled(input_ids=ids, labels=ids)
    addresses = {tensor.data_ptr() for tensor in saved}
    assert addresses and addresses.isdisjoint(weight.data_ptr() for weight in experts.parameters())


def test_a_recomputation_chooses_on_the_device_of_its_block():
    """Under a `device_map`, a block gets its input on the device of the block before it, and moves it itself."""
    (site, *_) = find_moe(build("mixtral").to("meta"))
    (choices,) = BlockCall(site.block, [site], None, (torch.zeros(2, 3, 64),), None, {}).initial_choices()
    assert choices.device.type == "meta" and len(choices) == 6


@pytest.mark.slow
def test_dropout_draws_the_same_again_in_backward(device):
    model, runs = adapt(build("mixtral", attention_dropout=0.5, use_cache=False)), []
    model.enable_input_require_grads()
    model = prepare_moe(model.to(device).train(), compile=True)
    for checkpointing in (False, True, True, True):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(5)
        runs.append(results(model))
    for run in runs[1:]:
        assert_near(run, runs[0], 1e-4)


def test_a_compiled_model_copies_pickles_saves_and_takes_another_adapter(tmp_path):
    stock = build("mixtral", use_cache=False).train()
    model = prepare_moe(copy.deepcopy(stock), load_balancing_coef=0, compile=True)
    assert_near(results(model), results(stock), 1e-4)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert compilations(other) == [] and other.state_dict().keys() == stock.state_dict().keys()
    model.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.cache_implementation is None

    def with_second_adapter(model):
        model = adapt(model)
        model.add_adapter("other", lora_config(model, r=2))
        shake(model).set_adapter("other")
        return results(model.train())

    assert_near(with_second_adapter(model), with_second_adapter(stock), 1e-4)
    assert "get_compiled_call" not in vars(prepare_moe(model, compile=False))


def test_what_is_not_compiled_is_said():
    prepare = partial(prepare_moe, build("mixtral").train())
    with pytest.warns(UserWarning, match="fills a cache is not compiled"):
        results(prepare(compile=True))
    with pytest.raises(TypeError, match="compile='max-autotune' must be"):
        prepare(compile="max-autotune")


@pytest.mark.parametrize("checkpointing", [True, False])
def test_the_fused_kernels_trace_with_adapters_and_packed_weights(checkpointing, monkeypatch):
    monkeypatch.setattr(blocks, "backward_reads_experts", lambda _: True)  # uncompiled experts always finish
    launches = []
    for model in pair("gpt_oss", "cpu", "mxfp4", checkpointing):
        with dry_run("sm90") as gpu, torch.autocast("cpu", torch.bfloat16):
            results(model)
        launches.append(gpu.launched)
    compiled, plain = launches
    assert [name for name in compiled if name != "hf_moe_highest"] == plain and "hf_moe_sm90_down_gradient" in plain
    assert "hf_moe_highest" in compiled  # in place of torch's topk
    assert not counters["graph_break"]


def after_experts(model, function):
    for block in base_model_of(model).base_model.layers if function else ():
        block.mlp.register_forward_hook(lambda _module, _inputs, y: function(y))
    return model


@pytest.mark.parametrize(
    ("name", "after", "runs"),
    [
        ("gpt2", None, 1),
        ("gpt_oss", None, 1),
        ("qwen3_moe", lambda y: 0.5 * y, 1),
        ("qwen3_moe", lambda y: y * y, 2),
        ("qwen3_moe", torch.tanh, 2),
    ],
)
def test_recomputed_experts_finish_only_if_backward_reads_their_output(name, after, runs):
    compiled = after_experts(pair(name, "cpu", "mxfp4" if name == "gpt_oss" else None)[0], after)
    with dry_run("sm90") as gpu, torch.autocast("cpu", torch.bfloat16):
        results(compiled)
    layers = gpu.launched.count("hf_moe_sm90_down_gradient")
    assert layers and gpu.launched.count("hf_moe_sm90_up") == 2 * layers
    assert gpu.launched.count("hf_moe_gather") == (runs + 1) * layers  # the last is that of dx
    assert not counters["graph_break"]


def test_only_the_recomputation_keeps_what_backward_reads(monkeypatch):
    make, kinds = fused._forward_routine, []
    monkeypatch.setattr(fused, "_forward_routine", lambda *given, **kind: kinds.append(kind) or make(*given, **kind))
    with dry_run("sm90"), torch.autocast("cpu", torch.bfloat16):
        results(pair("qwen3_moe", "cpu")[0])
    assert kinds == [{"saves": False, "finishes": True}, {"saves": True, "finishes": False}]


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "after"), [(None, None), ("nf4", None), (None, torch.tanh)])
def test_gradients_are_those_of_a_whole_recomputation(format, after, monkeypatch):
    model, runs = pair("qwen3_moe", "cuda", format)[0], []
    for verdict in (blocks.backward_reads_experts, lambda _: True):
        monkeypatch.setattr(blocks, "backward_reads_experts", verdict)
        compiled = after_experts(copy.deepcopy(model), after)
        with torch.autocast("cuda", torch.bfloat16):
            runs.append([results(compiled) for _ in range(3)])
    for actual, expected in zip(*runs, strict=True):
        assert_near(actual, expected, 1e-3)
