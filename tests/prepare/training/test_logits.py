"""The loss computes the logits of labelled positions only, and a chunk at a time."""

import copy
from functools import partial

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_moe import prepare_moe, shard_experts
from hf_moe.prepare.losses import chunked_loss
from hf_moe.prepare.losses.head import use_lazy_logits
from tests.helpers import tiny_trainer
from tests.kernels.cases import assert_near
from tests.prepare.experts.models import adapt, build
from tests.ranks import run_ranks

VOCABULARY, PADDED = 1001, 1008
WIDTHS = [(VOCABULARY,), (PADDED,)]
IDS = torch.arange(2, 98).view(3, 32)
LABELS = IDS.where(IDS % 5 > 0, -100)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "LEAST_CHUNK", 4 * VOCABULARY)


def models(name="mixtral", **changes):
    """One that is prepared, and the stock one."""
    stock = build(name, vocab_size=VOCABULARY, **changes).train()
    return prepare_moe(copy.deepcopy(stock), load_balancing_coef=0), stock


def gradients(model, loss):
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


class MostLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and result.shape[-1:] in WIDTHS:
            is_product = "mm" in func.__name__ or "linear" in func.__name__
            self.rows = max(self.rows, result.shape[:-1].numel() * is_product)
        return result


@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 200}], ids=str)
def test_the_loss_is_the_stock_one_and_never_holds_all_logits(name, extra):
    ours, stock = models(name, logits_scaling=3.0, tie_word_embeddings=True)
    with MostLogits() as most:
        actual = gradients(ours, convert_to_fp32(ours(IDS, labels=LABELS, **extra)).loss)
    assert 0 < most.rows <= IDS.numel() // chunked_loss.CHUNKS
    assert_near(actual, gradients(stock, stock(IDS, labels=LABELS, **extra).loss), 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 200}], ids=str)
def test_each_labelled_logit_is_computed_once_and_no_other(compiled, frozen, extra, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_compile", lambda function: function)
    monkeypatch.setattr(chunked_loss, "LENGTHS", IDS.numel())  # so that no chunk is filled up
    (ours, stock), products = models("granitemoe", logits_scaling=3.0), []
    for model in (ours, stock):
        model.lm_head.requires_grad_(not frozen)
    use_lazy_logits(ours.lm_head, compiled)
    linear = chunked_loss.linear
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked_loss, "linear", lambda x, *rest: products.append(len(x)) or linear(x, *rest))
        actual = gradients(ours, 3 * ours(IDS, labels=LABELS, **extra).loss)
    assert sum(products) == (LABELS[:, 1:] != -100).sum()
    assert_near(actual, gradients(stock, 3 * stock(IDS, labels=LABELS, **extra).loss), 1e-5)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_chunks_have_few_lengths_whatever_the_number_of_labels(reduction, monkeypatch):
    monkeypatch.setattr(chunked_loss, "LEAST_CHUNK", 70 * VOCABULARY)
    stock, x, products = torch.nn.Linear(8, VOCABULARY), torch.randn(301, 8), []
    use_lazy_logits(ours := copy.deepcopy(stock), False)
    linear = chunked_loss.linear
    monkeypatch.setattr(chunked_loss, "linear", lambda x, *rest: products.append(len(x)) or linear(x, *rest))

    def step(head, target):
        head.zero_grad()
        return gradients(head, functional.cross_entropy(head(x), target, reduction=reduction).sum())

    for labelled in [*range(1, 297, 7), 301]:
        target = torch.randint(VOCABULARY, (301,)).where(torch.randperm(301) < labelled, -100)
        assert_near(step(ours, target), step(stock, target), 1e-5)
    assert set(products) == {*range(16, 70, 16), 61}  # The last has no position left to be filled up with.


def test_the_loss_and_its_scaling_compile_once_each_for_any_number_of_labels(device, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    monkeypatch.setattr(chunked_loss, "_compile", partial(torch.compile, backend=counter, fullgraph=True))
    stock = torch.nn.Linear(16, VOCABULARY, device=device)
    use_lazy_logits(ours := copy.deepcopy(stock), True)

    def step(head, x, target):
        head.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(head(x).float().view(-1, VOCABULARY), target.view(-1)) / 3
        return gradients(head, loss)

    for length, labelled in (80, 80), (75, 31), (121, 1), (64, 9):
        x = torch.randn(2, length, 16, device=device, requires_grad=True)
        target = torch.randint(VOCABULARY, (2, length), device=device)
        target[0], target[1, labelled:] = -100, -100
        assert_near(step(ours, x, target), step(stock, x, target), 0.01)
    assert counter.frame_count == (1 if device == "cuda" else 2)  # On a GPU the loss has a kernel of its own.
    assert not ours.weight.grad.equal(ours.weight.grad.bfloat16().float())  # scaled straight into float32


@pytest.mark.parametrize("classes", [VOCABULARY, PADDED])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_head_with_a_bias_stays_in_float32_though_its_loss_is_under_autocast(device, classes, reduction):
    stock, x = torch.nn.Linear(8, classes, device=device), torch.randn(96, 8, device=device)
    use_lazy_logits(ours := copy.deepcopy(stock), False)

    def step(head):
        scores = head(x)
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(scores, LABELS.flatten().to(device), reduction=reduction)
        return gradients(head, loss.sum())

    assert_near(step(ours), step(stock), 1e-5)


def test_a_loss_that_trains_nothing_takes_no_gradients(monkeypatch):
    ours, stock = (model.requires_grad_(False) for model in models())
    monkeypatch.delattr(torch.autograd, "grad")
    assert_near({"loss": ours(IDS, labels=LABELS).loss}, {"loss": stock(IDS, labels=LABELS).loss}, 1e-5)


def test_hooks_for_saved_tensors_get_no_logits():
    (ours, stock), widths = models(), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: widths.update(t.shape[-1:]) or t.detach(), lambda t: t):
        loss = ours(IDS, labels=LABELS).loss
    assert widths and not widths & {VOCABULARY, PADDED}
    assert_near(gradients(ours, loss), gradients(stock, stock(IDS, labels=LABELS).loss), 1e-5)


def test_the_loss_has_a_second_derivative():
    def curvature(model):
        first = torch.autograd.grad(model(IDS, labels=LABELS).loss, [*model.parameters()], create_graph=True)
        return gradients(model, sum(gradient.square().sum() for gradient in first))

    assert_near(*map(curvature, models(attn_implementation="eager")), 1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_float16_gradients_overflow_no_sooner_than_the_stock_ones(compiled):
    """Summed over the tokens before the loss is divided by their number, these would pass 65,504."""
    stock, x = torch.nn.Linear(8, VOCABULARY, bias=False).half(), torch.full((96, 8), 1000.0).half()
    torch.nn.init.zeros_(stock.weight)
    use_lazy_logits(ours := copy.deepcopy(stock), compiled)
    target = torch.zeros(96, dtype=torch.int64)
    assert_near(*(gradients(head, functional.cross_entropy(head(x).float(), target)) for head in (ours, stock)), 0.01)


def test_under_autocast_and_adapters_too():
    ours, stock = (adapt(model, modules_to_save=["lm_head"]).train() for model in models())
    with torch.autocast("cpu", torch.bfloat16), MostLogits() as most:
        output = convert_to_fp32(ours(IDS, labels=LABELS))
    assert 0 < most.rows <= IDS.numel() // chunked_loss.CHUNKS and output.logits.dtype == torch.float32
    assert output.loss.item() == pytest.approx(stock(IDS, labels=LABELS).loss.item(), rel=0.01)


def test_a_batch_without_labels_has_the_stock_loss_and_gradients():
    unlabelled = torch.full_like(IDS, -100)
    for extra in {}, {"num_items_in_batch": 200}:
        actual, expected = (gradients(model, model(IDS, labels=unlabelled, **extra).loss) for model in models())
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [lambda model: model, adapt], ids=["bare", "peft"])
@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_evaluation_takes_chunks_too_and_inference_gets_a_plain_tensor(name, wrap, mode):
    ours = wrap(models(name, logits_scaling=3.0)[0]).eval()
    with mode(), torch.autocast("cpu", torch.bfloat16):
        with MostLogits() as most:
            output = convert_to_fp32(ours(IDS, labels=LABELS))
        logits = ours(IDS).logits
    assert 0 < most.rows <= IDS.numel() // chunked_loss.CHUNKS
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(output.logits, logits.float())
    torch.testing.assert_close(output.loss, functional.cross_entropy(logits[:, :-1].float().mT, LABELS[:, 1:]))


def test_the_trainer_evaluates_in_chunks_and_still_predicts(tmp_path):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
    ours, stock = (tiny_trainer(model, rows, tmp_path) for model in models())
    with MostLogits() as most:
        loss = ours.evaluate(rows)["eval_loss"]
    assert 0 < most.rows <= IDS.numel() // chunked_loss.CHUNKS
    assert loss == pytest.approx(stock.evaluate(rows)["eval_loss"])
    torch.testing.assert_close(ours.predict(rows).predictions, stock.predict(rows).predictions)


def _step_on_a_rank(folder):
    chunked_loss.LEAST_CHUNK = 4 * VOCABULARY
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)] * 2
    options = {"per_device_train_batch_size": 3, "ddp_backend": "gloo", "ddp_find_unused_parameters": True}
    (under_ddp, stock), (sharded, _) = models(), models()
    tiny_trainer(stock, rows, folder, **options).train()
    for model, place in (under_ddp, lambda model: model), (sharded, partial(shard_experts, expert_parallel_size=2)):
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(chunked_loss, "all_logits")  # which any read would call
            tiny_trainer(place(model), rows, folder, **options).train()
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(IDS).logits, stock.eval()(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_neither_ddp_nor_sharding_reads_the_logits(tmp_path):
    run_ranks(2, _step_on_a_rank, tmp_path)


def test_the_host_waits_for_the_device_once():
    class Waits(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("tolist", "item", "nonzero", "equal", "__bool__", "__int__")
            return func(*args, **kwargs or {})

    use_lazy_logits(head := torch.nn.Linear(8, VOCABULARY).requires_grad_(False), False)
    logits = head(torch.randn(96, 8, requires_grad=True))
    with Waits() as waits:  # a mode is off inside the call that it intercepts, so go past the outermost
        options = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}
        options |= {"ignore_index": -100, "reduction": "mean"}
        logits.__torch_function__(functional.cross_entropy, (), (logits, LABELS.flatten()), options)
    assert waits.count == 1
