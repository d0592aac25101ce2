"""The model card, and telling a card of ours from one that a person has written or edited."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, StrictUndefined

from hf_moe.prepare.provenance.local_paths import text_without_paths
from hf_moe.reports.figures import LogHistory, Sizes, curve, held_out_losses, perplexity, shares, short_count
from hf_moe.resources import resource
from hf_moe.storage.card_objectives import Objective, find_objective

CARD, PLOT = "README.md", "expert_load.png"

_AUTO_CLASSES = {
    "text-generation": "AutoModelForCausalLM",
    "image-text-to-text": "AutoModelForImageTextToText",
    "text-classification": "AutoModelForSequenceClassification",
    "feature-extraction": "AutoModel",
}
_LAST_LOGGED = {
    "lm_loss": "Training loss",
    "load_balancing_loss": "Balance loss (1 is even)",
    "eval_accuracy": "Held-out accuracy",
}
_SEAL = "<!-- hf_moe rewrites this card until you edit it. weights:{} text:{} -->\n"
_SEALED = re.compile(
    r"(?P<text>.*)" + _SEAL.strip().format(r"(?P<weights>\w+)", r"(?P<digest>\w+)") + r"\s*", re.DOTALL
)


@dataclass(frozen=True, kw_only=True)
class Card:
    """The facts that a model card states."""

    name: str  # The folder or Hub id that the card's snippet loads.
    weights: str  # A digest of the weights that the card describes.
    sizes: Sizes
    task: str = "text-generation"
    settings: Mapping[str, object] = field(default_factory=dict)
    converted: bool = True  # If not, the base model was an MoE already.
    adapter: bool = False
    stock_class: str | None = None  # Set if the model runs without hf_moe.
    has_tokenizer: bool = True
    chats: bool = False  # The tokenizer has a chat template.
    tags: Sequence[str] = ()
    base_model: str | None = None
    license: Mapping[str, str] = field(default_factory=dict)  # The base model's `license*` metadata.
    dataset: str | None = None
    dataset_on_hub: bool = False
    note: str | None = None
    history: LogHistory = ()
    load: np.ndarray | None = None  # (L, E): assignments
    load_source: str = ""

    @property
    def objective(self) -> Objective | None:
        """What the model was last trained for, unless that was its own loss."""
        return find_objective(self.history)


def render_card(card: Card) -> dict[str, bytes]:
    """Return the contents of the card and of its plot, by file name."""
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"short": short_count, "code": _code, "plain": _plain}
    base = (card.base_model or "A model").split("/")[-1]
    title = f"{base} with {'an adapter' if card.adapter else f'{card.sizes.num_experts} experts'}"
    text = environment.from_string(resource("model_cards/template.md").read_text(encoding="utf-8")).render(
        card=card,
        sizes=card.sizes,
        title=title,
        metadata=_metadata(card, title).to_yaml(),
        auto_class=_AUTO_CLASSES[card.task],
        generates=card.task in ("text-generation", "image-text-to-text"),
        name_line=_name_line(card.name),
        steps=max((entry["step"] for entry in card.history), default=0),
        results=list(_results(card) if card.objective is None else _results_of(card.objective, card.history)),
        busiest=None if card.load is None else shares(card.load).max() * card.sizes.num_experts,
        plot=PLOT,
    )
    files = {CARD: _seal(text, card.weights).encode()}
    if card.load is not None:
        from hf_moe.reports.plots import load_png  # matplotlib would slow `import hf_moe`

        files[PLOT] = load_png(card.load, card.sizes.layers)
    return files


def described_weights(text: str) -> str | None:
    """Return `Card.weights` of a card that hf_moe wrote, or None if a person wrote or edited this `text`."""
    sealed = _SEALED.fullmatch(text)
    return sealed["weights"] if sealed and sealed["digest"] == _digest(sealed["text"]) else None


def renamed(text: str, name: str) -> str:
    """Return an unedited card of hf_moe's for upload: it loads the model from `name`, and holds no local path."""
    sealed = _SEALED.fullmatch(text.replace("\r\n", "\n"))
    assert sealed is not None
    text = re.sub(r"(?m)^name = .*$", lambda _: _name_line(name), sealed["text"])
    return _seal(text_without_paths(text), sealed["weights"])


def _code(text: object) -> str:
    """Return `text` as a span of code, which nothing in it can end."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _plain(text: str) -> str:
    """Return `text` on one line, with nothing in it that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _name_line(name: str) -> str:
    return f"name = {json.dumps(name, ensure_ascii=False)}"


def _seal(text: str, weights: str) -> str:
    """Append the comment that holds the digests of the weights and of the text, by which an edit is noticed."""
    return f"{text.rstrip()}\n\n{_SEAL.format(weights, _digest(text))}"


def _digest(text: str) -> str:
    # Without the white space, since git and the Hub's client change line ends and the like.
    return hashlib.sha256("".join(text.lstrip("\ufeff").split()).encode()).hexdigest()[:12]


def _results(card: Card) -> Iterator[tuple[str, int, float]]:
    for name, losses in held_out_losses(card.history).items():
        ends = sorted({min(losses), max(losses)})
        yield from ((f"{name.capitalize()} loss", step, losses[step]) for step in ends)
        if card.task == "text-generation":
            yield from ((f"{name.capitalize()} perplexity", step, perplexity(losses[step])) for step in ends)
    for key, name in _LAST_LOGGED.items():
        if values := curve(card.history, key):
            yield name, max(values), values[max(values)]


def _results_of(objective: Objective, history: LogHistory) -> Iterator[tuple[str, int, float]]:
    for key, name in objective.figures.items():
        if values := curve(history, key):
            yield from ((f"Held-out {name}", step, values[step]) for step in sorted({min(values), max(values)}))


def _metadata(card: Card, title: str) -> ModelCardData:
    results, objective = None, card.objective
    key, name = next(iter(objective.figures.items())) if objective else ("eval_loss", "loss")
    if card.dataset and (values := curve(card.history, key)) and math.isfinite(value := values[max(values)]):
        dataset, metric = " ".join(card.dataset.split()), name.lower().replace(" ", "_")
        results = [EvalResult(card.task, dataset, dataset, metric, round(value, 4), metric_name=f"Held-out {name}")]
    return ModelCardData(
        library_name="peft" if card.adapter else "transformers",
        pipeline_tag=card.task,
        tags=list(dict.fromkeys([*card.tags, objective.tag] if objective else card.tags)),
        base_model=card.base_model,
        datasets=[card.dataset] if card.dataset_on_hub else None,
        eval_results=results,
        model_name=title if results else None,
        **card.license,
    )
