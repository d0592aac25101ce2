"""`prune_experts` and `hf-moe prune`: layouts, formats, the cost, and what is refused."""

import json
import re
import shlex

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_moe import dequantize_experts, find_moe, load_moe, prepare_moe, prune_experts, quantize_experts
from hf_moe.cli import main
from hf_moe.surgery.pruning import calibration
from hf_moe.surgery.pruning.calibration import calibrate
from hf_moe.surgery.pruning.criteria import CRITERIA, rank_experts
from tests.helpers import perturb, random_ids, relative_error, slow_but, tiny_model, tiny_moe, tiny_tokenizer
from tests.picture_models import processor_of, save_model, write_chats
from tests.prepare.quantization.publishing import as_gpt_oss, publish_model, write
from tests.stock_vision_models import tiny_vision_model
from tests.surgery.pruning.models import BATCHES, EXPERTS, barred_logits, logits, prune, save, stock, write_text

WIDE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 128}
LAYOUTS = {
    "copies": {},
    "fine-grained": {"granularity": 2, "shared_fraction": 0.25, "router_bias": True},
    "low-rank": {"expert_rank": 2},
    "loss-free": {"router": "sigmoid", "balance": "bias"},
    "noisy": {"router": "noisy", "layers": [1]},
    "gshard": {"router": "gshard", "capacity_factor": 100.0},
}


def same_bytes(first, second):
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def table(output):
    """Return the printed figures after the number of experts, by that number."""
    rows = [line.split() for line in output.splitlines() if re.match(r" +\d", line)]
    return {int(experts): figures for experts, *figures in rows}


@pytest.mark.parametrize("layout", slow_but(LAYOUTS, "fine-grained"))
def test_a_converted_model_is_pruned_on_disk_and_in_memory(tmp_path, layout):
    model = perturb(tiny_moe(num_experts=EXPERTS, **LAYOUTS[layout]), std=0.2)
    out, kept = prune(save(model, tmp_path / "model"), "--keep", 0.5)
    assert (out / "modeling_hf_moe.py").exists() and load_moe(out).moe_config.num_experts == 6
    assert relative_error(logits(load_moe(out)), barred_logits(model, kept)) < 1e-5

    expected = barred_logits(model, rank_experts(calibrate(model, BATCHES), groups=1).best(4))
    assert relative_error(logits(prune_experts(model, BATCHES, 4)), expected) < 1e-5
    assert relative_error(logits(load_moe(save(model, tmp_path / "saved"))), expected) < 1e-5


@pytest.mark.parametrize("kind", ["stock", "converted"])
def test_a_model_trains_before_and_after_it_is_pruned(kind):
    model = prepare_moe(stock(), 0.01) if kind == "stock" else tiny_moe(num_experts=EXPERTS, balance="bias")
    ids, config = random_ids(), model.config
    earlier = model.train()(input_ids=ids, labels=ids).loss
    earlier.backward()
    settings = config.to_dict()
    prune_experts(model, iter(BATCHES), 6)(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters()).step()
    for site in find_moe(model):
        assert site.experts.down_proj.grad.shape[0] == 6 and site.router.weight.grad.any()
        assert site.routing.index.max() < 6
    assert config.to_dict() == settings, "another model may share the old config"


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_a_published_format_is_kept_with_the_experts_bytes(tmp_path, name):
    model, folder = stock(name, **WIDE), tmp_path / "model"
    mxfp4 = as_gpt_oss, lambda _, tensor: tensor.ndim == 3, {"quant_method": "mxfp4"}
    publish_model(model, folder, *(mxfp4 if name == "gpt_oss" else ()))
    tiny_tokenizer().save_pretrained(folder)
    out, kept = prune(folder, "--keep", 6, "--dtype", "float32")

    before, after = (load_file(each / "model.safetensors") for each in (folder, out))
    assert {tensor.dtype for tensor in after.values()} & {torch.uint8, torch.float8_e4m3fn}
    assert after.keys() == {key for key in before if not re.search(r"experts\.([6-9]|1\d)\.", key)}
    for key, tensor in after.items():
        layer, _, rest = key.partition(".mlp.")
        if found := re.match(r"experts\.(\d+)(.*)", rest):
            expected = before[f"{layer}.mlp.experts.{kept[f'{layer}.mlp'][int(found[1])]}{found[2]}"]
        else:
            expected = before[key][kept[f"{layer}.mlp"]] if rest else before[key]
        assert same_bytes(tensor, expected), key
    old, new = (json.loads((each / "config.json").read_text()) for each in (folder, out))
    assert new == {key: 6 if value == EXPERTS else value for key, value in old.items()}
    original, pruned = (dequantize_experts(load_moe(each, dtype=torch.float32)) for each in (folder, out))
    assert relative_error(logits(pruned), barred_logits(original, kept)) < 1e-5


@pytest.mark.parametrize("format", slow_but(["nf4", "mxfp4", "fp8"]))
def test_experts_that_hf_moe_quantized_are_not_rounded_again(tmp_path, format):
    model = quantize_experts(stock(**WIDE), format)
    out, kept = prune(save(model, tmp_path / "model"), "--keep", 6)
    assert relative_error(logits(load_moe(out)), barred_logits(model, kept)) < 1e-5

    before, kept = model.state_dict(), rank_experts(calibrate(model, BATCHES), groups=1).best(6)
    for key, tensor in prune_experts(model, BATCHES, 6).state_dict().items():
        layer, _, rest = key.partition(".mlp.")
        assert same_bytes(tensor, before[key].data[kept[f"{layer}.mlp"]] if rest else before[key]), key
    assert torch.equal(logits(load_moe(save(model, tmp_path / "saved"))), logits(model))


@pytest.mark.parametrize("criterion", slow_but(CRITERIA, "reconstruction"))
def test_groups_stay_equal_and_a_prediction_layer_follows(tmp_path, criterion):
    model = stock("deepseek_v3", n_group=3, topk_group=2, num_nextn_predict_layers=1)
    tensors = load_file((folder := save(model, tmp_path / "model")) / "model.safetensors")
    last = {key: tensor for key, tensor in tensors.items() if ".layers.1." in key}
    write(folder, tensors | {key.replace(".layers.1.", ".layers.2."): -tensor for key, tensor in last.items()})
    with pytest.raises(SystemExit, match=r"leave 7 of 12 experts, but .* 3 equal groups .* Keep 6 or 9\."):
        prune(folder, "--keep", 7)

    out, kept = prune(folder, "--keep", 6, "--criterion", criterion)
    assert [expert // 4 for expert in kept["model.layers.1.mlp"]] == [0, 0, 1, 1, 2, 2]
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(out)), barred_logits(model, kept)) < 1e-5
    after = load_file(out / "model.safetensors")
    last, drafting = ({key.split(".", 3)[3]: after[key] for key in after if f".layers.{n}." in key} for n in (1, 2))
    assert drafting.keys() == last.keys() and all(torch.equal(drafting[key], -last[key]) for key in last)


def test_the_printed_cost_is_that_of_the_written_model(tmp_path, capsys):
    model = stock(output_router_logits=True)
    model.save_pretrained(folder := tmp_path / "model", max_shard_size="50KB")
    tiny_tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("Apache")
    chat = {"prompt": "Name a colour. ", "completion": "Blue, or else green."}
    (other := tmp_path / "other.jsonl").write_text(json.dumps(chat))
    out, _ = prune(folder, "--keep", 4, "--check", other)
    printed, pruned = table(capsys.readouterr().out), AutoModelForCausalLM.from_pretrained(out)
    assert (out / "LICENSE").exists()

    ids = tiny_tokenizer()(chat["prompt"] + chat["completion"] + "<eos>", return_tensors="pt").input_ids
    start = len(chat["prompt"])
    old, new = (each(ids).logits[0, start - 1 : -1].log_softmax(-1) for each in (model, pruned))
    for experts, log_probabilities in {EXPERTS: old, 4: new}.items():
        loss = torch.nn.functional.nll_loss(log_probabilities, ids[0, start:])
        kl = torch.nn.functional.kl_div(log_probabilities, old, log_target=True, reduction="batchmean")
        assert list(map(float, printed[experts][-2:])) == pytest.approx([loss.item(), kl.item()], abs=1e-4)
    assert printed[4][1] == f"{sum(tensor.nbytes for tensor in pruned.state_dict().values()) / 1000:.3g}KB"

    main(["prune", str(folder), str(tmp_path / "text.txt"), str(tmp_path / "none"), "--row_length", "64", "--dry_run"])
    sizes = table(capsys.readouterr().out)
    assert list(sizes) == [12, 10, 9, 7, 6, 4, 3] and sizes[4] == printed[4][:4] and not (tmp_path / "none").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granitemoe", "qwen2_moe", "gpt_oss", "deepseek_v3", "converted"])
def test_the_printed_command_heals_the_model(tmp_path, capsys, name):
    model = perturb(tiny_moe(num_experts=EXPERTS), std=0.2) if name == "converted" else stock(name)
    out, _ = prune(save(model, tmp_path / "my models/model"), "--keep", 4)
    *_, command = (printed := capsys.readouterr().out).splitlines()
    main([*shlex.split(command)[1:], "--num_train_epochs", "4", "--use_cpu"])
    healed, pruned = load_moe(f"{out}-healed"), load_moe(out)
    first, *_, last = (entry["eval_loss"] for entry in healed.log_history if "eval_loss" in entry)
    assert last < first == pytest.approx(float(table(printed)[4][-1]), abs=1e-4)
    assert not torch.equal(*(find_moe(each)[0].router.weight for each in (healed, pruned)))
    main(["export", f"{out}-healed", str(tmp_path / "merged")])
    assert relative_error(logits(load_moe(tmp_path / "merged")), logits(healed)) < 1e-4


def test_experts_that_are_quantized_for_the_calibration_are_written_as_they_were(tmp_path, capsys):
    model = stock(**WIDE)
    out, kept = prune(save(model, tmp_path / "model"), "--keep", 6, "--expert_quantization", "nf4")
    assert "--expert_quantization nf4 --teacher_expert_quantization nf4" in capsys.readouterr().out
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(out)), barred_logits(model, kept)) < 1e-5
    with pytest.raises(SystemExit, match="is quantized already"):
        prune(save(quantize_experts(model, "nf4"), tmp_path / "4/model"), "--keep", 6, "--expert_quantization", "fp8")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma4"])
def test_pictures_are_calibrated_on(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    model, routed, calibrate = save_model(family), [], calibration.calibrate
    write_chats(count=30)
    monkeypatch.setattr(calibration, "calibrate", lambda model, batches: calibrate(model, map(noted, batches)))

    def noted(batch):
        routed.append("pixel_values" in batch)
        return batch

    main(["prune", "moe", "data/chats.jsonl", "pruned", "--keep", "3", "--check", "data/chats.jsonl"])
    assert routed and all(routed) and processor_of("pruned").image_processor is not None
    assert {site.num_experts for site in find_moe(type(model).from_pretrained("pruned"))} == {3}


@pytest.mark.slow
def test_a_vision_language_model_keeps_its_tower(tmp_path):
    model = tiny_vision_model("qwen3_vl_moe")
    out, kept = prune(save(model, tmp_path / "model"), "--keep", 3)
    pruned = type(model).from_pretrained(out).state_dict()
    for key, tensor in model.state_dict().items():
        layer = next((layer for layer in kept if key.startswith(f"{layer}.")), None)
        assert torch.equal(pruned[key], tensor[kept[layer]] if layer else tensor), key


def test_prune_experts_names_what_is_wrong_and_changes_nothing():
    model = stock()
    before = logits(model)
    for message, arguments in {
        r"leave 1 of 12 experts, but each token uses 2\. Keep 2\.": (BATCHES, 1),
        r"has only 12\. Keep 12\.": (BATCHES, 13),
        "keep=1.5 must be": (BATCHES, 1.5),
        "keep=True must be": (BATCHES, True),
        "has 24 tokens.* at least 192": ([{"input_ids": random_ids()}], 6),
        "has 0 tokens": ([], 6),
        "must yield dicts": ([random_ids()], 6),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            prune_experts(model, *arguments)
    with pytest.raises(ValueError, match="criterion='best' is unknown. Use one of reconstruction, layerwise, reap"):
        prune_experts(model, BATCHES, 6, criterion="best")
    assert torch.equal(logits(model), before)
    with pytest.raises(ValueError, match="has an adapter. Merge it"):
        prune_experts(get_peft_model(model, LoraConfig(target_modules=["v_proj"])), BATCHES, 6)
    with pytest.raises(ValueError, match="has no MoE layer"):
        prune_experts(tiny_model(), BATCHES, 6)
    with pytest.raises(ValueError, match=r"multiple of granularity=2\. Keep 4 or 6\."):
        prune_experts(tiny_moe(num_experts=8, granularity=2), BATCHES, 5)


def test_the_command_names_what_is_wrong_and_writes_nothing(tmp_path):
    folder, text, out = save(stock(), tmp_path / "model"), write_text(tmp_path / "text.txt"), tmp_path / "out"
    short = write_text(tmp_path / "short.txt", lines=1)
    for message, arguments in {
        "give one size": (text, out, "--keep", "4,6"),
        "no OUTPUT_DIR": (text, "--keep", 6),
        "takes numbers": (text, out, "--keep", "half"),
        "already holds a model": (text, folder, "--keep", 6),
        "is an input of this command": (text, folder, "--keep", 6, "--overwrite"),
        r"has 3\d tokens.* at least 192": (short, out, "--keep", 6),
        "absent.txt": (text, out, "--keep", 6, "--check", tmp_path / "absent.txt"),
    }.items():
        with pytest.raises(SystemExit, match=message):
            main(["prune", str(folder), *map(str, arguments)])
    assert not out.exists()
