"""`prepare_moe(compile=True)`: compiled blocks for training, and CUDA graphs wherever the host would set the pace."""

from torch import nn
from transformers import PreTrainedModel

from hf_moe.prepare.compiling.blocks import CompiledBlocks
from hf_moe.prepare.compiling.generation import use_decoding_graphs
from hf_moe.prepare.sites import Blocks, Observer, observe


def is_compiled(observer: Observer) -> bool:
    """Return whether the model that `observer` watches was prepared with `compile=True`."""
    return observer.blocks.is_compiled


def set_compiled(model: PreTrainedModel, observer: Observer, compiled: bool) -> None:
    """Switch compiled blocks and the CUDA graphs of `generate` on or off for `model`."""
    if compiled != is_compiled(observer):
        observer.blocks = CompiledBlocks() if compiled else Blocks()
        use_decoding_graphs(model, compiled)


def forgo_block_graphs(model: nn.Module) -> None:
    """Have the compiled blocks of `model`, if it has any, capture no CUDA graph. Those of `generate` stay."""
    if isinstance(blocks := observe(model, "forgo_block_graphs").blocks, CompiledBlocks):
        blocks.uses_graphs = False
