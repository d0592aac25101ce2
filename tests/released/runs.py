"""The runs that wrote the stored checkpoints, and that the tests resume."""

import hf_moe
from tests.helpers import random_ids, tiny_trainer

IDS = random_ids(2, 6) % 16
RECIPE_RUN = "train --model_name_or_path dense --dataset_name text.txt --output_dir run --num_experts 2 --top_k 1"
RECIPE_RUN += " --max_length 16 --max_steps 4 --save_steps 2 --use_cpu true"


def trainer(model, folder, ranks=1):
    """Four steps of AdamW, with a checkpoint every two."""
    rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(16, 8) % 16]
    arguments = {
        "max_steps": 4,
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4 // ranks,
    }
    callbacks = [hf_moe.LoadBalancingCallback()]
    return tiny_trainer(model, rows, folder, callbacks=callbacks, save_strategy="steps", save_steps=2, **arguments)
