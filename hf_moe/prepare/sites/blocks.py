"""The one wrapper around a decoder block's call: the mask and any forced choices go in, and the routing comes out.

All of them pass as plain tensors. So the routers' losses have their graph under either kind of checkpointing, and
`run_block` is a pure function, which can be compiled.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_moe.compat.models import execution_device
from hf_moe.prepare.sites.site import Observed, Site

Choices = Sequence[Tensor | None]
"""For each MoE layer of a block, the experts (T, k) that it must choose, with -1 where it is free, or None."""
BlockResult = tuple[Any, list[Observed]]
"""The block's own output, and what each of its MoE layers did."""


class BlockCall(NamedTuple):
    """One call of a decoder block."""

    block: nn.Module
    sites: Sequence[Site]
    """The block's MoE layers."""
    forward: Any
    """A `partial` of the block's forward method, which holds the keyword arguments."""
    args: tuple[Any, ...]
    """The positional arguments, of which the first is the hidden states (batch, length, H)."""
    mask: Tensor | None
    """(T,), False for padding."""
    blanks: dict[Hashable, Tensor | None]
    """A cache of blanks, which are ids (T, k) of -1 that force no choice. All the calls of one pass share it."""
    forced: Choices = ()
    """The experts that a replay gives the `sites`. It is empty if nothing is replayed."""

    @property
    def hidden(self) -> Tensor:
        return self.args[0]

    def initial_choices(self) -> tuple[Tensor | None, ...]:
        """Return the `forced` choices, and -1 for the rest. Nothing may write to them.

        Given these, a first pass runs the same operations as its recomputation, whether or not anything is replayed.
        """
        choices = [*map(self._blank, range(len(self.sites)))]
        for place, forced in enumerate(self.forced):
            if (blank := choices[place]) is not None and forced is not None:
                choices[place] = torch.empty_like(blank).copy_(forced)
        return tuple(choices)

    def _blank(self, place: int) -> Tensor | None:
        """Return the blank for the site at this `place` in the block.

        Two sites of one block never share a blank, since torch.compile would merge them into one input.
        """
        site, tokens = self.sites[place], self.hidden.shape[:2].numel()
        device = self._device_of(site)
        if (kind := (place, tokens, site.forced_k, device)) not in self.blanks:
            self.blanks[kind] = site.blank(tokens, device)
        return self.blanks[kind]

    def _device_of(self, site: Site) -> torch.device:
        """Return the router's device. Under a `device_map` the hidden states may still be on an earlier block's."""
        return execution_device(site.router) or next(site.router.parameters(), self.hidden).device


def run_block(
    forward: Callable[..., Any], sites: Sequence[Site], mask: Tensor | None, choices: Choices, *args: Any
) -> BlockResult:
    """Return `forward(*args)`, and what each of the block's `sites` did meanwhile. No state outlasts the call."""
    for site, forced in zip(sites, choices, strict=True):
        site.open(mask, forced)
    try:
        output = forward(*args)
    finally:
        observed = [site.close() for site in sites]
    return output, observed


class Blocks:
    """Runs a model's blocks as they are. `CompiledBlocks` is the other way to run them."""

    is_compiled = False

    def row_length(self, tokens: int, width: int) -> int:
        """Return the length to which a row of so many tokens should be filled up, in a model of this `width`."""
        return tokens

    def run(self, call: BlockCall, choices: Choices) -> BlockResult:
        """Run a block once, with these `choices` forced on its MoE layers."""
        return run_block(call.forward, call.sites, call.mask, choices, *call.args)

    def run_checkpointed(self, call: BlockCall, checkpoint: Callable[..., Any]) -> BlockResult:
        """Run a block under `checkpoint`, such that its recomputation sees the same mask and makes the same choices.

        Attention need not be deterministic. A near tie that fell the other way would change the shapes of what backward
        reads, or the messages that other ranks wait for.
        """
        choices, fields, returns_tuple = call.initial_choices(), len(Observed._fields), False
        call, inputs = call._replace(args=()), call.args  # The checkpoint alone keeps the inputs, and may offload them.

        def flat(*args: Any) -> tuple[Any, ...]:  # Reentrant checkpointing tracks only the tensors of one flat tuple.
            nonlocal returns_tuple
            output, observed = self.run(call._replace(args=args), choices)
            returns_tuple = isinstance(output, tuple)
            return *(output if returns_tuple else (output,)), *(part for seen in observed for part in seen)

        results = checkpoint(flat, *inputs)
        start = len(results) - fields * len(call.sites)
        observed = [Observed(*results[at : at + fields]) for at in range(start, len(results), fields)]
        choices = tuple(
            initial if seen.choices is None else seen.choices.detach()
            for initial, seen in zip(choices, observed, strict=True)
        )
        return results[:start] if returns_tuple else results[0], observed
