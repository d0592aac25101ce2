"""Converted models in the libraries around Transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from hf_moe import LoadBalancingCallback, MoEConfig, convert_to_moe
from tests.helpers import (
    perturb,
    random_ids,
    relative_error,
    text_rows,
    tiny_model,
    tiny_moe,
    tiny_tokenizer,
    tiny_trainer,
)

HEAVY = {"load_balancing_coef": 1.0, "z_loss_coef": 0.1}


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_pipeline_generates_from_a_saved_model(family, tmp_path):
    model, tokenizer = perturb(tiny_moe(family)), tiny_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    options = {"max_new_tokens": 6, "do_sample": False}

    (result,) = pipeline("text-generation", tmp_path, device="cpu")("Hello", return_tensors=True, **options)

    assert (
        result["generated_token_ids"]
        == model.generate(**tokenizer("Hello", return_tensors="pt"), **options)[0].tolist()
    )


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("fields", [{}, {"expert_rank": 2}, {"shared_fraction": 0.5, "balance": "bias"}])
def test_device_map_auto(fields, offload, tmp_path):
    model, ids = perturb(tiny_moe(**fields)), random_ids()
    model.save_pretrained(tmp_path)
    limits = (
        {"max_memory": {"cpu": model.get_memory_footprint() * 2 // 3}, "offload_folder": tmp_path / "offload"}
        if offload
        else {}
    )

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", **limits)

    assert any(weight.is_meta for weight in loaded.model.layers[1].mlp.parameters()) == offload
    assert relative_error(loaded(ids if offload else ids.to(loaded.device)).logits, model(ids).logits) < 1e-5


def test_model_that_a_device_map_has_hooked_converts_unless_its_mlps_are_offloaded(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    options, ids = {"offload_folder": tmp_path / "offload"}, random_ids()

    dense = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"}, **options)
    loss = convert_to_moe(dense, MoEConfig(num_experts=4)).train()(ids, labels=ids).loss
    torch.testing.assert_close(loss, tiny_moe().train()(ids, labels=ids).loss)

    dense = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, **options)
    with pytest.raises(ValueError, match="layer 0 is offloaded.*hf-moe convert"):
        convert_to_moe(dense)


@pytest.mark.parametrize("reentrant", [False, True])
def test_sft_trainer_makes_the_stock_trainers_update(reentrant, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = text_rows(4) + text_rows(4, length=7, seed=1)
    stock = tiny_trainer(
        perturb(tiny_moe(**HEAVY)), rows, tmp_path, callbacks=[LoadBalancingCallback()], gradient_accumulation_steps=2
    )
    before = flat(stock.model)
    stock.train()

    same = (
        "max_steps per_device_train_batch_size gradient_accumulation_steps train_sampling_strategy optim learning_rate"
    )
    same += " lr_scheduler_type max_grad_norm logging_steps save_strategy use_cpu bf16 disable_tqdm"
    args = trl.SFTConfig(
        str(tmp_path),
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        pad_to_multiple_of=16,
        **{name: getattr(stock.args, name) for name in same.split()},
    )
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
    sft = trl.SFTTrainer(
        perturb(tiny_moe(**HEAVY)),
        args,
        train_dataset=data,
        processing_class=tiny_tokenizer(),
        callbacks=[LoadBalancingCallback()],
    )
    sft.train()

    assert relative_error(flat(sft.model) - before, flat(stock.model) - before) < 1e-4
    for key in "load_balancing_loss", "lm_loss":
        assert sft.state.log_history[0][key] == pytest.approx(stock.state.log_history[0][key], rel=1e-4)


def test_lora_on_attention_trains_with_the_routers_losses_and_reloads(tmp_path):
    peft = pytest.importorskip("peft")

    def train(moe=HEAVY, **options):
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(perturb(tiny_moe(**moe)), lora)
        before = flat(model)
        tiny_trainer(model, text_rows(), tmp_path, callbacks=[LoadBalancingCallback()], **options).train()
        return model.eval(), flat(model) - before

    model, change = train()
    assert relative_error(train(label_smoothing_factor=1e-7, gradient_checkpointing=True)[1], change) < 1e-4
    assert relative_error(train({"balance": "none", "z_loss_coef": 0.0})[1], change) > 0.01

    ids = random_ids()
    model.save_pretrained(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(perturb(tiny_moe()), tmp_path / "adapter").merge_and_unload()
    assert relative_error(merged(ids).logits, model(ids).logits) < 1e-5
    assert relative_error(merged(ids).logits, perturb(tiny_moe())(ids).logits) > 1e-3
