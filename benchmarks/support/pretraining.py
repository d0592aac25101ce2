"""A small Llama, pretrained on the spot, and the training loop that `layouts.py` fine-tunes it with.

Its text is the source of the installed PyTorch, docstrings included, and whatever the caller adds.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, get_linear_schedule_with_warmup

Encode = Callable[[str], Tensor]
"""From a text to rows of token ids."""

VOCABULARY = 4096
SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 6}
BATCH, LEARNING_RATE, REPEATS = 64, 2e-3, 4


def encoder(tokenizer: Tokenizer, length: int) -> Encode:
    def encode(text: str) -> Tensor:
        pieces = [text[start : start + 50_000] for start in range(0, len(text), 50_000)]  # for all cores
        ids = torch.cat([torch.tensor(piece.ids) for piece in tokenizer.encode_batch_fast(pieces)])
        return ids[: len(ids) // length * length].view(-1, length)

    return encode


def pretrain(texts: list[str], steps: int, length: int, device: str) -> tuple[PreTrainedModel, Encode]:
    """Train a tokenizer and a model. `texts` are seen REPEATS times, and source code fills the rest of the steps."""
    source, wanted = [], 4 * steps * BATCH * length  # in characters, of which a token has fewer than four
    for file in sorted(Path(torch.__file__).parent.rglob("*.py")):
        source.append(file.read_text(encoding="utf-8")[:60_000])
        if (wanted := wanted - len(source[-1])) < 0:
            break
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    )
    encode = encoder(tokenizer, length)

    torch.manual_seed(0)
    rows = torch.cat([encode(text) for text in texts] * REPEATS + [encode("".join(source))])[: steps * BATCH]
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES)).to(device)
    train(model, rows, BATCH, LEARNING_RATE, weight_decay=0.1)
    print(f"pretrained {model.num_parameters() / 1e6:.1f}M parameters on {rows.numel():,} tokens", flush=True)
    return model, encode


def train(
    model: PreTrainedModel, rows: Tensor, batch: int, rate: float, *, router_factor: float = 1, weight_decay: float = 0
) -> None:
    """One shuffled pass, as `Trainer(bf16=True)` makes it: fused AdamW, clipping, a tenth of warm-up, linear decay."""
    trained = {name: weight for name, weight in model.train().named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight for name, weight in trained.items() if ".router." not in name]},
        {"params": [weight for name, weight in trained.items() if ".router." in name], "lr": rate * router_factor},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, weight_decay=weight_decay, fused=True)
    batches = rows[torch.randperm(len(rows))].to(model.device).split(batch)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for ids in batches:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
