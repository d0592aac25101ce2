"""Feed-forward experts in the layout of Transformers' own MoE models, and the dense MLP of the same form."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_moe.config import check_integer
from hf_moe.kernels import ACTIVATIONS, Activation, activate, feed_forward
from hf_moe.nn.experts import Experts
from hf_moe.nn.projections import Adapters, run_experts, traced


class _FeedForwardWeights(nn.Module):
    """Holds an up- and a down-projection, with any leading axes. A gated up is `gate_up_proj`, the gate first."""

    down_proj: nn.Parameter
    down_proj_bias: nn.Parameter | None
    is_transposed = False

    def __init__(
        self,
        stack: tuple[int, ...],
        hidden_size: int,
        intermediate_size: int,
        activation: str | Callable[[Tensor], Tensor],
        gated: bool,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_integer("hidden_size", hidden_size, 1)
        check_integer("intermediate_size", intermediate_size, 1)
        if not callable(activation) and activation not in ACTIVATIONS:
            raise ValueError(f"activation={activation!r} is unknown. Use {', '.join(ACTIVATIONS)}, or a function.")
        self.hidden_size, self.intermediate_size, self.gated = hidden_size, intermediate_size, gated
        self.activation = activation
        self.up_name = "gate_up_proj" if gated else "up_proj"
        shapes = {
            self.up_name: (*stack, (1 + gated) * intermediate_size, hidden_size),
            "down_proj": (*stack, hidden_size, intermediate_size),
        }
        for name, shape in shapes.items():
            weight = torch.empty(shape, device=device, dtype=dtype)
            setattr(self, name, nn.Parameter(weight))
            setattr(self, f"{name}_bias", nn.Parameter(weight.new_empty(shape[:-1])) if bias else None)
        self.reset_parameters()

    @property
    def up(self) -> nn.Parameter:
        return getattr(self, self.up_name)

    @property
    def up_bias(self) -> nn.Parameter | None:
        return getattr(self, f"{self.up_name}_bias")

    @property
    def has_gate(self) -> bool:
        return self.gated

    @property
    def has_bias(self) -> bool:
        return self.down_proj_bias is not None

    @property
    def kernel_activation(self) -> Activation:
        """The activation as the kernels take it: a name, or a function of the entire pre-activation."""
        return traced(self, _activate, self.activation) if callable(self.activation) else self.activation

    def reset_parameters(self) -> None:
        init_like_linear(self.up, self.up_bias)
        init_like_linear(self.down_proj, self.down_proj_bias)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"activation={self.activation!r}, gated={self.gated}, bias={self.up_bias is not None}"
        )


class FeedForward(_FeedForwardWeights):
    """One dense MLP, with the parameters of `FeedForwardExperts` less the first axis. It serves as a shared expert.

    Args:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width inside.
        activation: "silu", "gelu_tanh", "gelu" or "relu", or any elementwise function. One that is made of the usual
            functions, clamps and constants is fused as the named ones are.
        gated: Multiply the activation by a second projection, as Llama does.
        bias: Give each projection a bias.
        device, dtype: Where the weights are made, and as what.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        gated: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((), hidden_size, intermediate_size, activation, gated, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        a = activate(functional.linear(x, self.up, self.up_bias), self.kernel_activation, self.intermediate_size)
        return functional.linear(a, self.down_proj, self.down_proj_bias)


class FeedForwardExperts(_FeedForwardWeights, Experts):
    """E MLPs that run on the fused kernels.

    The parameters are `gate_up_proj` (E, 2I, H), or `up_proj` (E, I, H) if not `gated`; `down_proj` (E, H, I); and with
    `bias`, the same names with `_bias`.

    Args:
        num_experts: E.
        hidden_size: H, the width of a token.
        intermediate_size: I, the width inside.
        activation: "silu", "gelu_tanh", "gelu" or "relu", or any elementwise function. One that is made of the usual
            functions, clamps and constants is fused as the named ones are.
        gated: Multiply the activation by a second projection, as Llama does.
        bias: Give each projection a bias.
        device, dtype: Where the weights are made, and as what.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        gated: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_integer("num_experts", num_experts, 1)
        super().__init__((num_experts,), hidden_size, intermediate_size, activation, gated, bias, device, dtype)

    @property
    def num_experts(self) -> int:
        return self.down_proj.shape[0]

    def forward(self, x: Tensor, index: Tensor, weights: Tensor, adapters: Adapters = None) -> Tensor:
        compute = partial(feed_forward, x, index, weights, activation=self.kernel_activation)
        return run_experts(self, compute, index, adapters)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, {super().extra_repr()}"


def init_like_linear(weight: Tensor, bias: Tensor | None = None) -> None:
    """Draw each (out, in) matrix of `weight`, and its bias, as `nn.Linear` does."""
    bound = weight.shape[-1] ** -0.5
    for tensor in (weight, bias):
        if tensor is not None:
            nn.init.uniform_(tensor, -bound, bound)


def _activate(module: Any, h: Tensor) -> Tensor:
    if not module.gated:
        return module.activation(h)
    gate, value = h.chunk(2, dim=-1)
    return module.activation(gate) * value
