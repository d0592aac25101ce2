"""Feed-forward experts, from tokens and their routing to the mixed output."""

from torch import Tensor

from hf_moe.kernels import twins
from hf_moe.kernels.grouped import gather, grouped_matmul, scatter
from hf_moe.kernels.routing import sort_by_expert
from hf_moe.kernels.types import Activation


def expert_ffn(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Activation,
) -> Tensor:
    """Return, in the dtype of `x` (T, H), the sum over j of `weights[t, j]` times expert `index[t, j]` of `x[t]`.

    `down` is (E, H, I). `up` is (E, I, H), or (E, 2I, H) for gated experts, the gate first. `activation` is "silu",
    "gelu_tanh", "gelu" or "relu", or a function from the whole pre-activation to (rows, I). An index outside
    [0, E) is skipped. Follows autocast.
    """
    plan = sort_by_expert(index, len(up))
    h = grouped_matmul(scatter(x, plan), up, plan.offsets, up_bias)
    y = grouped_matmul(twins.activate(h, activation, down.shape[2]), down, plan.offsets, down_bias)
    return gather(y, plan, weights).to(x.dtype)
