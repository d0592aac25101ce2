"""Tiny real architectures and an offline tokenizer, for every test."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

import hf_moe

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
HEADS = {"causal": AutoModelForCausalLM, "base": AutoModel, "classifier": AutoModelForSequenceClassification}
EOS, PAD, VOCABULARY = 256, 257, 258  # after one token for each byte

_SIZES = {
    "vocab_size": VOCABULARY,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,  # at the usual 0.02 so narrow an MLP barely moves the logits
}
_GPT2 = {"n_inner": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_LLAMA = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content + '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_model(family="llama", head="causal", seed=0, **config):
    """A dense model in eval mode, without dropout. The same arguments give the same weights."""
    sizes = _SIZES | (_GPT2 if family == "gpt2" else _LLAMA) | config
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = HEADS[head].from_config(AutoConfig.for_model(family, **sizes))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # they start at zero, which would hide their loss
                parameter.normal_(std=0.1)
    return model.eval()


def tiny_moe(family="llama", head="causal", **moe):
    """`tiny_model`, converted with the given `MoEConfig` fields; four experts unless they say otherwise."""
    return hf_moe.convert_to_moe(tiny_model(family, head), hf_moe.MoEConfig(**{"num_experts": 4} | moe))


def perturb(model, std=0.05, seed=0):
    """Move every trainable weight as training would, so that experts differ and routing matters."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += std * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def tiny_tokenizer():
    """A byte-level tokenizer for the tiny models, with a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<pad>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<eos>",
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=_CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def random_ids(rows=2, length=12, seed=0):
    """Token ids (rows, length), none of them special."""
    return torch.randint(EOS, (rows, length), generator=torch.Generator().manual_seed(seed))


def text_rows(count=8, length=12, seed=0):
    """A data set for a language model: rows of equal length, without padding."""
    return [{"input_ids": ids, "labels": ids} for ids in random_ids(count, length, seed)]


def tiny_trainer(model, rows, folder, *, trainer=Trainer, callbacks=None, compute_loss_func=None, **arguments):
    """A quiet Trainer on the model's device. It takes `rows` in order, and makes one step of plain SGD at rate 1."""
    defaults = {
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": model.device.type == "cpu",
        "dataloader_pin_memory": False,
    }
    args = TrainingArguments(str(folder), **defaults | arguments)
    return trainer(model, args, train_dataset=rows, callbacks=callbacks, compute_loss_func=compute_loss_func)


def relative_error(actual, expected):
    """The norm of the difference, over the norm of `expected`."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def slow_but(cases, *quick):
    """The `cases` of a parameter, of which `make test` runs only the `quick` ones."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
