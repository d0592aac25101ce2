"""A tiny model of each of Transformers' own MoE types."""

import inspect
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.helpers import EOS, PAD, VOCABULARY

EXPERTS, TOP_K = 4, 2
# Each is used where the config has a field of that name.
SIZES = {
    "vocab_size": VOCABULARY,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_experts_per_token"], TOP_K),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["shared_intermediate_size", "ffn_hidden_size", "expert_ffn_hidden_size"], 16),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "dense_intermediate_size", "router_hidden_size"], 16),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "o_lora_rank", "index_head_dim", "index_topk"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "linear_head_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "ssm_state_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "index_n_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "n_groups"], 1),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "mamba_n_heads", "mamba_num_heads", "mamba_head_dim"], 8),
    **dict.fromkeys(["vocab_size_per_layer_input", "unpadded_vocab_size"], VOCABULARY),
    **dict.fromkeys(["hidden_size_per_layer_input", "swa_head_dim", "global_head_dim", "rel_extent"], 8),
    **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 4),
    "first_dense_intermediate_size": 16,
    "n_shared_experts": 1,
    "enable_moe_block": True,
    "use_mamba_kernels": False,
}
SPECIAL = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def served_types():
    """Every causal-LM type whose experts go through Transformers' experts interface."""
    root = Path(transformers.__file__).with_name("models")
    return [
        name
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if any(
            "@use_experts_implementation" in path.read_text()
            for path in root.glob(f"{model_type_to_module_name(name)}/modeling_*.py")
        )
    ]


def tiny_config(name, **fields):
    default = AutoConfig.for_model(name).get_text_config()
    known = inspect.signature(type(default).__init__).parameters
    sizes = {key: value for key, value in SIZES.items() if key in known}
    return type(default)(**sizes | SPECIAL.get(default.model_type, {}) | fields)


def tiny_stock(name="mixtral", seed=0, **fields):
    """A stock MoE in eval mode, on Transformers' own eager experts. The same arguments give the same weights."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(tiny_config(name, **fields), experts_implementation="eager")
        for key, parameter in model.named_parameters():
            if key.endswith(("gate.weight", "router.weight")):  # some start at zero, where every choice is a tie
                parameter.normal_(std=0.3)
    return model.eval()
