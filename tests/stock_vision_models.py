"""Tiny vision-language models whose language model is one of Transformers' own MoEs."""

import inspect

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.stock_models import tiny_config

VISION_TYPES = ["qwen3_5_moe", "qwen3_vl_moe", "glm4v_moe", "gemma4"]
# Each is used where the vision tower's config has a field of that name.
_TOWER = {
    **dict.fromkeys(["depth", "num_hidden_layers"], 1),
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["hidden_size", "intermediate_size", "num_position_embeddings", "position_embedding_size"], 16),
    **dict.fromkeys(["head_dim", "global_head_dim"], 8),
    "out_hidden_size": 32,
    "patch_size": 2,
    "deepstack_visual_indexes": [0],
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}


def tiny_vision_model(name, tower_fields=(), **text_fields):
    """Return a model in eval mode, on Transformers' own eager experts. The same arguments give the same weights."""
    default = AutoConfig.for_model(name)
    tower = default.sub_configs["vision_config"]
    sizes = {key: value for key, value in _TOWER.items() if key in inspect.signature(tower.__init__).parameters}
    text = tiny_config(name, **({} if name == "gemma4" else {"rope_parameters": dict(_ROPE)}) | text_fields)
    text.use_cache = False
    config = type(default)(text_config=text.to_dict(), vision_config=tower(**sizes | dict(tower_fields)).to_dict())
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
        for key, parameter in model.named_parameters():
            if key.endswith("gate.weight"):  # some start at zero, where every choice is a tie
                parameter.normal_(std=0.3)
    return model.eval()
