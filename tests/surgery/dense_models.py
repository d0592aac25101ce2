"""A tiny model of each of Transformers' dense causal-LM types, and of some vision-language ones."""

from dataclasses import fields

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.helpers import EOS, PAD, VOCABULARY, random_ids

# Each is used where the config has a field of that name.
SIZES = {
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
    "initializer_range": 0.1,
    "is_decoder": True,
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim", "lru_width"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "decoder_ffn_dim", "dff"], 64),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads", "rotary_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads"], 4),
    **dict.fromkeys(["head_dim", "global_head_dim", "hidden_size_per_layer_input", "kv_lora_rank", "q_lora_rank"], 8),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "mamba_d_state", "mamba_chunk_size"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    "mamba_d_head": 16,
    "mamba_d_ssm": 64,
    "max_position_embeddings": 512,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mlp_multipliers": [0.5, 1.5]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen3_5_text": _HYBRID,
    "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen4_text": _HYBRID,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}

IMAGE = 255
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_VIT = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "temporal_patch_size": 1}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE - 1}
# Each turns the image of `inputs` into four tokens.
VISION_LANGUAGE = {
    "gemma3": {"vision_config": _VIT, "mm_tokens_per_image": 4, "image_token_index": IMAGE},
    "llava": {"vision_config": _VIT, "image_token_index": IMAGE},
    "qwen2_5_vl": {"vision_config": _QWEN_VISION, **_QWEN},
    "qwen3_5": {"vision_config": _QWEN_VISION, **_QWEN},
    "qwen4": {"vision_config": _QWEN_VISION, **_QWEN},
    "qwen3_vl": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}, **_QWEN},
}


def small_config(name, **settings):
    cls = CONFIG_MAPPING[name]
    known = {field.name for field in fields(cls)}
    sizes = {cls.attribute_map.get(key, key): value for key, value in SIZES.items()}
    sizes = {key: value for key, value in sizes.items() if key in known}
    if "text_config" in cls.sub_configs:
        sizes["text_config"] = small_config(cls().text_config.model_type).to_dict()
    return cls(**sizes | SPECIAL.get(name, {}) | VISION_LANGUAGE.get(name, {}) | settings)


def small_model(name, **settings):
    """A dense model in eval mode. Its MLPs' weights are redrawn, as some types start them at zero."""
    auto = AutoModelForImageTextToText if name in VISION_LANGUAGE else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = auto.from_config(small_config(name, **settings))
        for key, weight in model.named_parameters():
            if key.endswith(".bias") or (weight.ndim == 2 and not weight.any()):
                weight.normal_(std=0.1)
    return model.eval()


def inputs(name):
    """One batch for `small_model(name)`, with an image if it reads them."""
    ids = random_ids(2, 12) % 250
    if name not in VISION_LANGUAGE:
        return {"input_ids": ids}
    ids[:, 1], ids[:, 2:6] = IMAGE - 1, IMAGE
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    if name.startswith("qwen"):
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2), "mm_token_type_ids": (ids == IMAGE).int()}
        return {"input_ids": ids, "pixel_values": pixels.view(32, 48), **grid}
    kinds = {"token_type_ids": (ids == IMAGE).int()} if name == "gemma3" else {}
    return {"input_ids": ids, "pixel_values": pixels[..., :8, :8], **kinds}


def dense_types():
    """The causal-LM types that are dense by default, and that build and run at these sizes."""
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            with torch.device("meta"):
                default = AutoModelForCausalLM.from_config(CONFIG_MAPPING[name]())
                if any("expert" in key for key, _ in default.named_parameters()):
                    continue
        except Exception:  # some defaults build no model
            pass
        try:
            with torch.device("meta"):
                plan = AutoModelForCausalLM.from_config(small_config(name))
            if plan.num_parameters() < 5e6 and not any("expert" in key for key, _ in plan.named_parameters()):
                small_model(name)(**inputs(name))
                yield name
        except Exception:  # in whatever way Transformers refuses the sizes
            continue
