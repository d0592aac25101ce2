import re

from transformers import AutoModelForCausalLM

from hf_moe.cli import main
from hf_moe.cli.demo import PROMPT
from tests.helpers import tiny_model, tiny_tokenizer


def test_the_demo_shows_losses_loads_and_a_sample_and_saves_its_model(tmp_path, capsys):
    tiny_model("gpt2").save_pretrained(tmp_path / "dense")
    tiny_tokenizer().save_pretrained(tmp_path / "dense")
    main(["demo", f"--model_name_or_path={tmp_path / 'dense'}", f"--output_dir={tmp_path / 'out'}", "--max_steps=8"])
    shown = capsys.readouterr().out

    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", shown).groups()
    assert float(after) < float(before)
    loads = [[int(share) for share in re.findall(r"(\d+)%", row)] for row in re.findall(r"^ +\d +\d+%.*", shown, re.M)]
    assert [len(layer) for layer in loads] == [8, 8]  # four experts on each of two kinds of text
    assert all(abs(sum(layer) - 200) <= 4 for layer in loads)
    assert PROMPT in shown
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").moe_config.num_experts == 4
