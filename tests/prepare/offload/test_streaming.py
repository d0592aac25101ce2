"""An offloaded model computes what the resident one does, bit for bit."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_moe import find_moe, offload_experts
from hf_moe.kernels.ops import ffn
from hf_moe.prepare.compiling import block_graphs, blocks
from hf_moe.prepare.offload import block_inputs, stream
from hf_moe.prepare.sites import base_model_of
from tests.helpers import relative_error, slow_but, tiny_trainer
from tests.kernels.dry_run import dry_run
from tests.prepare.offload.models import are_equal, batch, pair, resident, step
from tests.ranks import run_ranks

ONE_LAYER_GIB = 60_000 / 2**30  # A layer of the tiny model has 55,296 bytes of NF4 experts.


@pytest.fixture(autouse=True)
def _deterministic(request, monkeypatch):
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(block_graphs, "HOST_TIME_OVER_LAUNCH_TIME", math.inf)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(blocks, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.fixture
def short_of_memory(monkeypatch):
    """Only the last block's input may stay on the device, and the others take several pages."""
    monkeypatch.setattr(block_inputs.BlockInputs, "_room_for", lambda *_: 1)
    monkeypatch.setattr(block_inputs, "PAGE_BYTES", 4096)


@pytest.fixture
def copied(monkeypatch):
    """The layers that are copied into a buffer, in order."""
    layers, fill = [], stream._Buffers.fill

    def counting(self, index):
        layers.extend([] if index in self._holds.values() else [index])
        fill(self, index)

    monkeypatch.setattr(stream._Buffers, "fill", counting)
    return layers


@pytest.mark.parametrize("checkpointing", [None, "default", "reentrant"])
@pytest.mark.parametrize(("name", "format"), [("qwen3_moe", "nf4"), ("gpt_oss", None), ("gpt2", "mxfp4")])
def test_a_step_is_the_resident_models(device, name, format, checkpointing, short_of_memory):
    offloaded, plain = pair(device, name=name, format=format, checkpointing=checkpointing)
    for _ in range(2):
        assert are_equal(step(offloaded), step(plain))


@pytest.mark.parametrize("checkpointing", [None, "default"])
def test_each_layer_is_copied_once_in_each_direction(checkpointing, copied):
    step(pair(checkpointing=checkpointing)[0])
    assert copied == [0, 1, 2, 3, 4, 2, 1, 0]  # The last two are still there when the backward pass begins.


def test_two_graphs_may_be_alive_at_once(device, short_of_memory):
    def gradients(model):
        first, second = (model(**batch(model, length)).loss for length in (24, 16))
        first.backward(retain_graph=True)
        (first + second).backward()
        return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    assert are_equal(*map(gradients, pair(device, checkpointing="default")))


@pytest.mark.parametrize("blocks_run", slow_but(["short", "long", "not checkpointed"], "short"))
def test_kept_and_streamed_blocks_share_one_compiled_graph(device, blocks_run, short_of_memory, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_GRAPHED_TOKENS", 8192 if blocks_run == "short" else 0)
    checkpointing = None if blocks_run == "not checkpointed" else "default"
    offloaded, plain = pair(device, ONE_LAYER_GIB, checkpointing=checkpointing, compile=True)
    for _ in range(3):
        assert are_equal(step(offloaded), step(plain))
    assert not counters["graph_break"]
    assert len(base_model_of(offloaded).base_model.moe_observer.blocks.functions) == 1


@pytest.mark.slow
def test_a_model_under_the_users_own_compile_still_streams():
    offloaded, plain = pair(layers=3)
    for ours, expected in zip(step(torch.compile(offloaded, backend="aot_eager")), step(plain), strict=True):
        assert relative_error(ours, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_twenty_trainer_steps_end_in_the_same_adapter(device, compile, short_of_memory, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 64, (80, 16))]
    settings = {"max_steps": 20, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"optim": "adamw_torch", "learning_rate": 1e-3, "gradient_checkpointing": True}

    def train(model):
        (trainer := tiny_trainer(model, rows, tmp_path, **settings)).train()
        losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history[:20]])
        return [losses, *(parameter for parameter in model.parameters() if parameter.requires_grad)]

    assert are_equal(*map(train, pair(device, compile=compile)))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("rows", [1, 4])
def test_generation_is_the_resident_models(device, rows, compile):
    ids = torch.randint(2, 64, (rows, 7), device=device)
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "use_cache": True}
    offloaded, plain = (m.eval().generate(input_ids=ids, **settings) for m in pair(device, compile=compile))
    assert torch.equal(offloaded, plain)


def test_a_few_tokens_copy_no_layer(copied):
    offloaded, plain = pair()
    with torch.no_grad():
        assert torch.equal(*(model.eval()(torch.tensor([[5]])).logits for model in (offloaded, plain)))
    assert not copied


@pytest.mark.parametrize("compile", slow_but([False, True], False))
def test_inputs_that_wait_on_the_host_leave_the_device(device, compile, short_of_memory, monkeypatch):
    model, inputs, saving = (
        pair(device, checkpointing="default", compile=compile)[0],
        [],
        block_inputs.BlockInputs.saving,
    )

    def watching(self, hidden):
        inputs.append(weakref.ref(hidden.untyped_storage()))
        return saving(self, hidden)

    monkeypatch.setattr(block_inputs.BlockInputs, "saving", watching)
    step(model)  # Compiling keeps its examples.
    inputs.clear()
    gc.disable()
    try:
        loss = model(**batch(model)).loss
        assert [alive() is not None for alive in inputs[1:]] == [False, False, False, True]
    finally:
        gc.enable()
    loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["copies", "products"])
def test_no_buffer_is_read_or_reused_early(slow, short_of_memory, monkeypatch):
    offloaded, plain = pair("cuda", checkpointing="default")
    expected, wait_event = step(plain), torch.cuda.Stream.wait_event
    assert are_equal(step(offloaded), expected)

    def stall(target):
        with torch.cuda.stream(target):
            torch.cuda._sleep(40_000_000)

    def run(*, waits):
        """Stall one side wherever it waits for the other. Unless it `waits`, the other side runs on regardless."""

        def before_copy(side, main):
            if waits or slow == "copies":
                wait_event(side, main.record_event())
            if slow == "copies":
                stall(side)

        def before_products(main, event):
            if waits or slow == "products":
                wait_event(main, event)
            if slow == "products":
                stall(main)

        monkeypatch.setattr(torch.cuda.Stream, "wait_stream", before_copy)
        monkeypatch.setattr(torch.cuda.Stream, "wait_event", before_products)
        results = step(offloaded)
        torch.cuda.synchronize()
        return results

    assert are_equal(run(waits=True), expected)
    monkeypatch.setattr(block_inputs.BlockInputs, "_room_for", lambda *_: 5)
    assert not are_equal(run(waits=False), expected)  # So the stalls are long enough to expose a missing wait.


@pytest.mark.parametrize(
    ("format", "piece", "runs"), [("nf4", 30, [34, 33, 33]), ("nf4", 25, [25] * 4), (None, 25, [25] * 4)]
)
def test_a_long_row_is_taken_in_pieces(device, format, piece, runs, monkeypatch):
    (offloaded, plain), lengths, in_one_piece = pair(device, format=format, layers=3), [], ffn._in_one_piece
    expected = step(plain, 50)
    monkeypatch.setattr(ffn, "PIECE_TOKENS", piece)
    monkeypatch.setattr(ffn, "_ROWS_OF_AN_EXPERT", 1)
    monkeypatch.setattr(ffn, "_in_one_piece", lambda o, *rest: lengths.append(len(o.x)) or in_one_piece(o, *rest))
    for ours, whole in zip(step(offloaded, 50), expected, strict=True):
        assert relative_error(ours, whole) < (1e-5 if device == "cpu" else 2e-2)
    assert lengths == 3 * runs


@pytest.mark.parametrize("compile", slow_but([False, True], False))
def test_many_pieces_are_recomputed_one_at_a_time(compile, monkeypatch):
    monkeypatch.setattr(blocks, "inductor", torch._dynamo.lookup_backend("aot_eager_decomp_partition"))
    monkeypatch.setattr(blocks, "MOST_GRAPHED_TOKENS", 0)
    monkeypatch.setattr(ffn, "PIECE_TOKENS", 25)
    monkeypatch.setattr(ffn, "_ROWS_OF_AN_EXPERT", 1)
    model = pair(layers=1, checkpointing="default", compile=compile)[0]
    with dry_run("sm90") as gpu, torch.autocast("cpu", torch.bfloat16):
        step(model, 50)
    order = [name.removeprefix("hf_moe_sm90_") for name in gpu.launched if name.endswith(("_up", "_down_gradient"))]
    assert order[-8:] == ["up", "down_gradient"] * 4 and not counters["graph_break"]


def test_a_long_pass_that_is_short_of_memory_gives_the_same_and_compacts_the_allocator(
    device, short_of_memory, monkeypatch
):
    calls = []
    monkeypatch.setattr(block_inputs, "LONG_PASS_TOKENS", 48)
    monkeypatch.setattr(block_inputs, "use_expandable_segments", lambda: calls.append(True))
    offloaded, plain = pair(device, checkpointing="default")
    assert are_equal(step(offloaded, 23), step(plain, 23)) and not calls
    assert are_equal(step(offloaded, 24), step(plain, 24)) and len(calls) == (device == "cuda")


def _step_under_ddp(device):
    offloaded, plain = pair(device, layers=3)
    ours, theirs = (torch.nn.parallel.DistributedDataParallel(model) for model in (offloaded, plain))
    assert len([*offloaded.parameters()]) - len(ours._module_parameters) == 3 * 4  # codes and scales, up and down
    length = 16 + 8 * torch.distributed.get_rank()
    return are_equal(step(ours, length), step(theirs, length))


def test_ddp_passes_over_the_offloaded_weights(device):
    assert run_ranks(2, _step_under_ddp, device, device=device) == [True, True]


def test_ddp_still_ignores_what_it_was_told_to_before_and_so_for_a_copy():
    layers = torch.nn.Sequential(*(site.module for site in find_moe(resident("cpu", name="gpt2"))))
    untold = offload_experts(copy.deepcopy(layers))
    ours = set(untold._ddp_params_and_buffers_to_ignore)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layers, ["a_buffer"])
    for model in (offload_experts(layers), copy.deepcopy(layers)):
        assert ours and set(model._ddp_params_and_buffers_to_ignore) == ours | {"a_buffer"}


def test_a_merged_adapter_reaches_the_next_pass(device):
    def logits(model):
        with torch.no_grad():
            before = model.eval()(**batch(model)).logits.clone()
            after = model.merge_and_unload()(**batch(model)).logits
        assert relative_error(after, before) < (1e-5 if device == "cpu" else 0.1)
        return after

    offloaded, plain = pair(device, format=None, layers=2)
    assert relative_error(logits(offloaded), logits(plain)) < (1e-6 if device == "cpu" else 0.05)


def test_a_layer_without_a_transformers_model_streams(device):
    layers = torch.nn.Sequential(*(site.module for site in find_moe(resident(device, name="gpt2"))))
    x = torch.randn(9, 64, device=device, dtype=next(layers.parameters()).dtype)
    expected = layers(x)
    assert torch.equal(offload_experts(layers)(x), expected)
