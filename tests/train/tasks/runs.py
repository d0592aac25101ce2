"""A tiny MoE with data for each task, a run of it from the command line, and the same run by TRL on plain PEFT."""

import json
from pathlib import Path
from unittest import mock

import torch
import trl
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, set_seed

import hf_moe
from hf_moe.cli import main
from tests.helpers import relative_error, tiny_model, tiny_tokenizer
from tests.prepare.experts.models import adapt
from tests.stock_models import tiny_stock

ADAPTER = "adapter_model.safetensors"
# It writes a line break after the token that ends a turn, as ChatML does.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
# Plain SGD keeps a difference in the gradients as large as it is. Adam would blow up the rounding of small ones.
SETTINGS = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_steps": 2, "disable_tqdm": True}


def said(role, text):
    return [{"role": role, "content": text}]


def question(n):
    return said("user", f"{n} + {n}?" + " Well?" * (n % 3))


ROWS = {
    "sft": [{"messages": question(n) + said("assistant", f"{2 * n}")} for n in range(12)],
    "dpo": [
        {
            "prompt": question(n),
            "chosen": said("assistant", f"It is {2 * n}."),
            "rejected": said("assistant", "No" * (n + 1)),
        }
        for n in range(12)
    ],
}
ROWS["distill"], ROWS["reward"] = ROWS["sft"], ROWS["dpo"]
ROWS["kto"] = [
    {"prompt": question(n), "completion": said("assistant", f"{n * n}"), "label": n % 3 == 0} for n in range(12)
]
ROWS["grpo"] = [{"prompt": question(n), "modulus": 5 + n} for n in range(8)]
TASK_SETTINGS = {"sft": {}, "dpo": {"beta": 0.2}, "kto": {"desirable_weight": 2.0}, "distill": {}, "reward": {}}
TASK_SETTINGS["grpo"] = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
OWN_SETTINGS = {"grpo": {"reward_funcs": f"{__name__}.remainder"}, "distill": {"teacher_model_name_or_path": "teacher"}}


def remainder(prompts, completion_ids, modulus, **_):
    """A reward that needs a column of the prompt's own row."""
    assert all(prompt == question(m - 5) for prompt, m in zip(prompts, modulus, strict=True))
    return [sum(ids) % m / m for ids, m in zip(completion_ids, modulus, strict=True)]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def tokenizer():
    made = tiny_tokenizer()
    made.chat_template = TEMPLATE
    return made


def furnish(family="qwen3_moe", **fields):
    """Save the model `moe` and each task's data in the working directory."""
    widths = {"hidden_size": 64, "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 64}
    tiny_stock(family, **widths | fields).save_pretrained("moe")
    tokenizer().save_pretrained("moe")
    tiny_model(seed=3).save_pretrained("teacher")
    for task, rows in ROWS.items():
        write_rows(f"{task}.jsonl", rows)
        write_rows(f"{task}-held-out.jsonl", rows[:2])


def save_adapter(folder, format=None):
    """Save an adapter on `moe` that stands for an earlier stage's: none of its factors is zero."""
    model = hf_moe.prepare_moe(AutoModelForCausalLM.from_pretrained("moe"))
    model = hf_moe.quantize_experts(model, format) if format else model
    adapt(model, target_modules=["q_proj"], task_type="CAUSAL_LM").save_pretrained(folder)


def save_adapter_of_embeddings(folder):
    """Save an adapter on `moe` whose weights' names end in the adapter's own name, as only an embedding's do."""
    model = hf_moe.prepare_moe(AutoModelForCausalLM.from_pretrained("moe"))
    targets = {"target_modules": ["embed_tokens"], "target_parameters": []}
    adapt(model, **targets, task_type="CAUSAL_LM").save_pretrained(folder, save_embedding_layers=False)


def command(task, *flags, **settings):
    paths = {"dataset_name": f"{task}.jsonl", "eval_dataset_name": f"{task}-held-out.jsonl", "output_dir": "out"}
    settings = (
        {"task": task, "model_name_or_path": "moe"}
        | paths
        | SETTINGS
        | TASK_SETTINGS[task]
        | OWN_SETTINGS.get(task, {})
        | settings
    )
    return ["train", *(f"--{key}={value}" for key, value in settings.items()), *flags]


def train(task, *flags, **settings):
    main(command(task, *flags, **settings))


def plain_model(format=None):
    """Return `moe` in plain Transformers, with the values that its experts have in `format`."""
    model = AutoModelForCausalLM.from_pretrained("moe", experts_implementation="eager")
    if format:
        quantized = hf_moe.quantize_experts(AutoModelForCausalLM.from_pretrained("moe"), format)
        model.load_state_dict(hf_moe.dequantize_experts(quantized).state_dict())
    return model


def train_by_trl(task, model, settings=None, rows=None, **options):
    """Train `model` as `train` does, but by TRL alone, and return it."""
    usual = SETTINGS | TASK_SETTINGS[task] | {"save_strategy": "no", "report_to": "none", "bf16": False}
    name, usual = ("Reward", usual) if task == "reward" else (task.upper(), usual | {"router_aux_loss_coef": 0.0})
    arguments = getattr(trl, f"{name}Config")("trl", **usual | (settings or {}))
    set_seed(arguments.seed)
    data = {"train_dataset": Dataset.from_list(rows or ROWS[task]), "processing_class": tokenizer()}
    with mock.patch("trl.trainer.base_trainer.send_telemetry"):
        trainer = getattr(trl, f"{name}Trainer")(model=model, args=arguments, **data, **options)
    trainer.train()
    return trainer.model


def from_adapter(folder, format=None):
    return PeftModel.from_pretrained(plain_model(format), folder, is_trainable=True)


def error_of_change(actual, expected, start=None):
    """Return the relative error in how far the weights have moved from `start`. Each is a model or a mapping."""
    actual, expected = (get_peft_model_state_dict(x) if isinstance(x, PeftModel) else x for x in (actual, expected))
    assert actual.keys() == expected.keys()

    def change(weights):
        return torch.cat([(weights[key] - (start or {}).get(key, 0)).flatten() for key in sorted(weights)])

    return relative_error(change(actual), change(expected))


def adapter_in(folder):
    return load_file(f"{folder}/{ADAPTER}")
