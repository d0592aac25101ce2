"""Fine-tune Transformers' mixtures of experts on fast CUDA kernels, or make one from a dense model.

Importing this package registers its models with Transformers' Auto classes. The names in `__all__` are public.
"""

from hf_moe import functional
from hf_moe.compat import classifiers  # noqa: F401 (gives every stock MoE a sequence classifier)
from hf_moe.config import MoEConfig
from hf_moe.kernels import set_kernel_cache, use_kernels
from hf_moe.nn import (
    Experts,
    FeedForward,
    FeedForwardExperts,
    GroupedLinear,
    GShardRouter,
    LowRankExperts,
    MoELayer,
    NoisyTopKRouter,
    Router,
    Routing,
    SigmoidRouter,
    SwitchRouter,
    TopKRouter,
)
from hf_moe.nn.parallel import Schedule
from hf_moe.prepare import experts  # noqa: F401 (registers experts_implementation="hf_moe")
from hf_moe.prepare.callbacks.load_balancing import LoadBalancingCallback
from hf_moe.prepare.callbacks.router_rate import RouterLearningRate
from hf_moe.prepare.model import prepare_moe
from hf_moe.prepare.offload import offload_experts
from hf_moe.prepare.quantization import ExpertQuantizationConfig, dequantize_experts, quantize_experts
from hf_moe.prepare.replay import RecordedRouting, RoutingReplayMixin, record_routing, replay_routing
from hf_moe.prepare.sharding import shard_experts
from hf_moe.prepare.sites import MoELosses, find_moe, moe_losses
from hf_moe.storage.opening import load_moe, load_packed
from hf_moe.surgery.convert import convert_to_moe
from hf_moe.surgery.export import export_model
from hf_moe.surgery.merge import merge_to_moe
from hf_moe.surgery.pruning import prune_experts

__all__ = [
    "ExpertQuantizationConfig",
    "Experts",
    "FeedForward",
    "FeedForwardExperts",
    "GShardRouter",
    "GroupedLinear",
    "LoadBalancingCallback",
    "LowRankExperts",
    "MoEConfig",
    "MoELayer",
    "MoELosses",
    "NoisyTopKRouter",
    "RecordedRouting",
    "Router",
    "RouterLearningRate",
    "Routing",
    "RoutingReplayMixin",
    "Schedule",
    "SigmoidRouter",
    "SwitchRouter",
    "TopKRouter",
    "convert_to_moe",
    "dequantize_experts",
    "export_model",
    "find_moe",
    "functional",
    "load_moe",
    "load_packed",
    "merge_to_moe",
    "moe_losses",
    "offload_experts",
    "prepare_moe",
    "prune_experts",
    "quantize_experts",
    "record_routing",
    "replay_routing",
    "set_kernel_cache",
    "shard_experts",
    "use_kernels",
]
