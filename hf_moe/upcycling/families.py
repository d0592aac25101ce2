"""The model families that can be converted. Each is one row of a table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

PREFIX = "hf_moe_"  # of a converted model's `model_type`


class DenseMLP(NamedTuple):
    """A dense MLP's weights, laid out as one expert's are."""

    up: Tensor
    """(I, H), or (2I, H) with the gate first."""
    down: Tensor
    """(H, I)."""
    up_bias: Tensor | None
    down_bias: Tensor | None


@dataclass(frozen=True)
class Family:
    """Where a family keeps its MLPs, and what their parts are called. The defaults are Llama's."""

    model_type: str
    blocks_name: str = "layers"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    activation: Callable[[PreTrainedConfig], str] = lambda config: config.hidden_act
    dropout: Callable[[PreTrainedConfig], float] = lambda config: 0.0  # on the MLP's output

    def blocks(self, model: PreTrainedModel) -> list[Any]:
        """The Transformer blocks of `model`, under any head. Each has an `mlp`."""
        return list(getattr(model.base_model, self.blocks_name))

    def projections(self, mlp: nn.Module) -> dict[str, nn.Module | None]:
        """The linear layers of a dense MLP by name, the down-projection last."""
        return {name: getattr(mlp, name, None) for name in (*self.up, self.down)}

    def read_mlp(self, mlp: nn.Module) -> DenseMLP:
        """The weights of a dense MLP, detached. They may share its memory."""
        *ups, down = (getattr(mlp, name) for name in (*self.up, self.down))
        biased = down.bias is not None
        return DenseMLP(
            up=torch.cat([_matrix(up) for up in ups]),
            down=_matrix(down),
            up_bias=torch.cat([up.bias.detach() for up in ups]) if biased else None,
            down_bias=down.bias.detach() if biased else None,
        )


def _matrix(linear: nn.Module) -> Tensor:
    weight = linear.get_parameter("weight").detach()
    return weight.T if isinstance(linear, Conv1D) else weight  # GPT-2's Conv1D stores (in, out)


FAMILIES = {
    family.model_type: family
    for family in [
        Family(
            "gpt2",
            blocks_name="h",
            up=("c_fc",),
            down="c_proj",
            activation=lambda config: config.activation_function,
            dropout=lambda config: config.resid_pdrop,
        ),
        Family("llama"),
        Family("mistral"),
        Family("qwen2"),
        Family("qwen3"),
    ]
}


def family_of(config: PreTrainedConfig) -> Family:
    """The family of a dense or a converted model's config."""
    family = FAMILIES.get(config.model_type.removeprefix(PREFIX))
    if family is None:
        raise ValueError(
            f"model_type={config.model_type!r} cannot be converted. Use a model of one of these types: "
            f"{', '.join(FAMILIES)}. A model that already has experts needs no conversion: load it with "
            'experts_implementation="hf_moe".'
        )
    return family
