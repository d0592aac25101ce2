"""Sharding a model: what each rank holds, how it gets it, and what is refused."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from hf_moe import MoEConfig, Schedule, convert_to_moe, find_moe, shard_experts
from hf_moe.kernels import feed_forward
from tests.helpers import EOS, perturb, random_ids, tiny_model, tiny_moe
from tests.ranks import run_ranks
from tests.sharded import ADAMW, Run, local, rows, with_lora

WIDE = {"intermediate_size": 256}  # so that a stack of experts is the largest tensor


class LargestTensor(TorchDispatchMode):
    """Finds the most elements that any operation has put in new memory."""

    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        borrowed = operation.is_view or operation.overloadpacket is torch.ops.aten.set_  # a mapped file, for one
        if type(result) is torch.Tensor and not result.is_meta and not borrowed:
            self.elements = max(self.elements, result.numel())
        return result


def assert_holds_its_part(model, unsharded, size):
    for name, parameter in model.named_parameters():
        expected = unsharded.get_parameter(name).chunk(size)[distributed.get_rank() % size]
        assert torch.equal(local(parameter), expected), name
        assert getattr(parameter, "expert", False) == (".experts." in name)


def three_ways_in(folder):
    config = MoEConfig(num_experts=8, init="random")  # so that the experts differ
    unsharded = convert_to_moe(tiny_model(**WIDE), config)
    unsharded.save_pretrained(folder)
    distributed.barrier()
    stack = unsharded.moe_layers()[0].experts.gate_up_proj.numel()
    for size in (2, 4):
        cut = shard_experts(convert_to_moe(tiny_model(**WIDE), config), size)
        assert cut.moe_layers()[0].experts.gate_up_proj.to_local().untyped_storage().nbytes() == 4 * stack // size
        with LargestTensor() as largest, mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # on this thread
            converted = convert_to_moe(tiny_model(**WIDE), config, expert_parallel_size=size)
            loaded = AutoModelForCausalLM.from_pretrained(folder, expert_parallel_size=size, schedule=Schedule(1))
        assert largest.elements == stack // size
        for model in (cut, converted, loaded):
            assert_holds_its_part(model, unsharded, size)
            torch.testing.assert_close(model(random_ids()).logits, unsharded(random_ids()).logits)
        assert find_moe(loaded)[0].exchange.schedule == Schedule(1)


@pytest.mark.filterwarnings("ignore:init='random'")
def test_converting_and_loading_build_only_the_ranks_own_experts(tmp_path):
    run_ranks(4, three_ways_in, tmp_path)


def new_head(folder):
    model = AutoModelForSequenceClassification.from_pretrained(folder, expert_parallel_size=2)
    return local(model.score.weight)


def test_replicas_start_from_the_same_new_head(tmp_path):
    tiny_moe().save_pretrained(tmp_path)
    first, second, *replica = run_ranks(4, new_head, tmp_path)
    assert first.any() and torch.equal(torch.cat([first, second]), torch.cat(replica))


def save(run, folder):
    run.model().save_pretrained(folder, max_shard_size="100KB")
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_save_pretrained_writes_an_ordinary_model(tmp_path):
    run = Run("gpt2")
    for reloaded in run_ranks(2, save, run.on(2), tmp_path / "sharded"):
        torch.testing.assert_close(reloaded, run.model().state_dict(), rtol=0, atol=0)
    save(run, tmp_path / "plain")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("sharded", "plain")]
    assert files[0] == files[1]


def save_and_load_the_trained_part(folder):
    model = perturb(convert_to_moe(AutoModelForCausalLM.from_pretrained(folder), MoEConfig(expert_rank=2)))
    expected = model(random_ids()).logits
    shard_experts(model, 2).save_pretrained(folder / "trained", trained_only=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder / "trained", expert_parallel_size=2)
    torch.testing.assert_close(loaded(random_ids()).logits, expected)
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


def test_low_rank_experts_alone_are_saved_and_loaded_sharded(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    run_ranks(2, save_and_load_the_trained_part, tmp_path)


def generate(run, rank=None):
    """Each rank has a prompt of its own. One stops at its first token, and the others at limits of their own."""
    model, rank = run.model(), distributed.get_rank() if rank is None else rank
    prompt = random_ids(1 + rank % 2, 3 + rank, seed=rank)
    first = model(prompt).logits[0, -1].argmax().item()
    options = {"max_new_tokens": 8 - 2 * rank, "eos_token_id": first if rank == 0 else EOS}
    return [model.generate(prompt, num_beams=beams, **options) for beams in (1, 2)]


def test_generation_that_ends_at_different_steps_finishes():
    ranks = run_ranks(4, generate, Run().on(2, Schedule(1, shadow=True)))
    assert [greedy.shape[1] - (3 + rank) for rank, (greedy, _) in enumerate(ranks)] == [1, 6, 4, 2]
    torch.testing.assert_close(ranks, [generate(Run(), rank) for rank in range(4)])


def train_and_predict(run, folder):
    """Keep the best of two steps, which the Trainer reloads from its checkpoint, and predict with that."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    each_step = {"max_steps": 2, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    trainer = replace(run, arguments=ADAMW | best | each_step).trainer(folder)
    trainer.train()
    moments = trainer.optimizer.state[trainer.model.moe_layers()[0].experts.down_proj]["exp_avg"]
    return trainer.state.best_global_step, len(local(moments)), trainer.predict(rows(7)).predictions


@pytest.mark.slow
def test_the_best_checkpoint_reloads_and_uneven_batches_give_every_row_once(tmp_path):
    *_, expected = train_and_predict(Run(), tmp_path / "one")
    for best_step, experts_in_optimizer, logits in run_ranks(4, train_and_predict, Run().on(4), tmp_path / "many"):
        assert (best_step, experts_in_optimizer) == (1, 2)
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def own_loop(run, ranks):
    """Two steps with accelerate alone, in which all but the first rank have nothing but padding."""
    accelerator, model = Accelerator(cpu=True), run.model().train().to("cpu")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    ids = random_ids()
    mask = torch.full_like(ids, accelerator.process_index == 0)
    for _ in range(2):
        loss = model(ids, attention_mask=mask, labels=ids.where(mask.bool(), -100), num_items_in_batch=22).loss
        accelerator.backward(loss * ranks)
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.get_state_dict(model)


def test_a_loop_of_ones_own_with_ranks_that_have_no_tokens():
    (expected,) = run_ranks(1, own_loop, Run(), 1)
    torch.testing.assert_close(run_ranks(4, own_loop, Run().on(2), 4)[0], expected)


def refusals(folder):
    for size, schedule, message in [
        (4, None, r"expert_parallel_size=4 does not divide the number of processes, 2.*\[1, 2\]"),
        (3, None, "num_experts=4 cannot be shared evenly among expert_parallel_size=3"),
        (0, None, "expert_parallel_size=0"),
        (2, Schedule(4), "group_size=4 does not divide 2"),
        (2, Schedule(shadow=[True]), "1 entries, but there are 4"),
    ]:
        dense = tiny_model()
        with pytest.raises(ValueError, match=message):
            convert_to_moe(dense, MoEConfig(num_experts=4), expert_parallel_size=size, schedule=schedule)
        assert not hasattr(dense, "moe_layers")
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_pretrained(folder, expert_parallel_size=size, schedule=schedule)
    with pytest.raises(ValueError, match="device_map='auto'"):
        AutoModelForCausalLM.from_pretrained(folder, expert_parallel_size=2, device_map="auto")
    with pytest.raises(ValueError, match="LlamaForCausalLM .* has no MoE layer"):
        shard_experts(tiny_model(), 2)
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"), pytest.raises(ValueError, match="FSDP settings"):
        shard_experts(tiny_moe(), 2)

    model = shard_experts(tiny_moe(), 2)
    with pytest.raises(ValueError, match="sharded already"):
        shard_experts(model, 2)
    with pytest.raises(ValueError, match="PeftModelForCausalLM was wrapped round a sharded model"):
        Run().trainer(folder, with_lora(shard_experts(tiny_moe(), 2))).train()
    if not torch.accelerator.is_available():
        with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="false"), pytest.raises(ValueError, match="use_cpu=True"):
            Trainer(model, TrainingArguments(folder))
    with pytest.raises(ValueError, match="FSDP settings"):
        replace(Run(), arguments={"fsdp": True}).trainer(folder, model).train()


def test_what_cannot_work_is_refused_before_training(tmp_path):
    tiny_moe().save_pretrained(tmp_path)
    run_ranks(2, refusals, tmp_path)


def under_transformers_expert_parallelism(folder):
    """The logits and this rank's gradients of a stock Mixtral, on our experts and on Transformers' own."""
    results = []
    for implementation in ("hf_moe", "grouped_mm"):
        spread = DistributedConfig(tp_size=2, enable_expert_parallel=True)
        options = {"experts_implementation": implementation, "distributed_config": spread}
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        with mock.patch("hf_moe.prepare.experts.feed_forward", wraps=feed_forward) as ours:
            output = model(random_ids(), labels=random_ids())
        assert ours.call_count == (2 if implementation == "hf_moe" else 0)
        output.loss.backward()
        results.append((local(output.logits), {name: local(p.grad) for name, p in model.named_parameters()}))
    torch.testing.assert_close(*results)
    return results[0]


def test_our_experts_run_under_transformers_own_expert_parallelism(tmp_path):
    unsharded = tiny_model("mixtral", num_local_experts=4)
    unsharded.save_pretrained(tmp_path)
    output = unsharded(random_ids(), labels=random_ids())
    output.loss.backward()
    name = "model.layers.0.mlp.experts.down_proj"
    for rank, (logits, gradients) in enumerate(run_ranks(2, under_transformers_expert_parallelism, tmp_path)):
        torch.testing.assert_close(logits, output.logits)
        torch.testing.assert_close(gradients[name], unsharded.get_parameter(name).grad.chunk(2)[rank])
