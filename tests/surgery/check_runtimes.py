"""Saved models in other programs: Transformers 4, llama.cpp and `transformers serve`. Run by `make test-runtimes`.

TRANSFORMERS_4 names a folder with that package, and LLAMA_CPP one with llama.cpp's convert_hf_to_gguf.py.
`llama-server` must be on the PATH.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
import requests
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from hf_moe import MoEConfig, convert_to_moe
from hf_moe.cli import main
from tests.conftest import ROOT
from tests.helpers import perturb, random_ids, tiny_model, tiny_moe, tiny_tokenizer
from tests.surgery.export.test_converted import LLAMA3_ROPE, YARN

pytestmark = pytest.mark.filterwarnings("ignore:normalize_top_k")

TEXT, VOCABULARY, NEW_TOKENS = "Experts share the work.", 384, 24
KNOWN = "HuggingFaceTB/SmolLM2-135M"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROPE = {"rope_type": "default", "rope_theta": 777.0}  # no release's default
CASES = {
    **{
        f"{family}-{'tied' if tied else 'untied'}": (family, {"tie_word_embeddings": tied, "rope_parameters": ROPE})
        for family in ("llama", "qwen2", "qwen3")
        for tied in (True, False)
    },
    "llama-scaled": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "qwen3-scaled": ("qwen3", {"rope_parameters": YARN}),
}
IN_TRANSFORMERS_4 = """
import pathlib, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
ids, text = torch.load(sys.argv[1])
for folder in map(pathlib.Path, sys.argv[2:]):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    torch.save((model(ids).logits, transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids), folder / "4.pt")
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each case's model and its export, which the command has made."""
    root = tmp_path_factory.mktemp("runtimes")
    options = {"vocab_size": VOCABULARY, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=ROOT / "LICENSE", model_prefix=root / "tokenizer", **options)
    made = {}
    torch.manual_seed(0)
    for name, (family, settings) in CASES.items():
        # llama.cpp takes any SentencePiece model for Mixtral. For Qwen it needs a byte-level tokenizer that it knows.
        tokenizer = LlamaTokenizer.from_pretrained(root) if family == "llama" else AutoTokenizer.from_pretrained(KNOWN)
        special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        dense = tiny_model(family, vocab_size=len(tokenizer), **special, **settings)
        model = perturb(convert_to_moe(dense, MoEConfig(num_experts=4, normalize_top_k=family != "qwen2")), std=0.15)
        model.save_pretrained(root / name / "moe")
        tokenizer.save_pretrained(root / name / "moe")
        if family == "llama":
            shutil.copy(root / "tokenizer.model", root / name / "moe")
        main(["export", str(root / name / "moe"), str(root / name / "stock")])
        made[name] = model, root / name / "stock"
    return made


@contextmanager
def serving(*command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(requests.ConnectionError):
                    if requests.get(f"{url}/health").ok:
                        break
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def serving_in_llama_cpp(folder):
    """Convert the model in `folder`, and serve it in float32."""
    script, gguf = os.path.join(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py"), folder / "model.gguf"
    subprocess.run([sys.executable, script, folder, "--outfile", gguf, "--outtype", "f32"], check=True)
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]
    return serving("llama-server", "--model", gguf, "--ctx-size", "256", *exact)


def test_transformers_4_gives_the_same_logits_and_tokens(exports, tmp_path):
    model, tokenizer = perturb(tiny_moe()), tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    model.save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    main(["export", str(tmp_path / "moe"), str(tmp_path / "stock")])
    exports = exports | {"plain tokenizer": (model, tmp_path / "stock")}

    torch.save((ids := random_ids(length=40), TEXT), tmp_path / "inputs.pt")
    command = [sys.executable, "-c", IN_TRANSFORMERS_4, tmp_path / "inputs.pt", *(path for _, path in exports.values())]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]})
    for name, (model, folder) in exports.items():
        logits, tokens = torch.load(folder / "4.pt")
        print(name, f"{(logits - model(ids).logits).abs().max():.1e}")
        torch.testing.assert_close(logits, model(ids).logits, rtol=0, atol=1e-4)
        assert tokens == AutoTokenizer.from_pretrained(folder.with_name("moe"))(TEXT).input_ids


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_gives_the_same_greedy_tokens(exports, name):
    model, folder = exports[name]
    ids = random_ids(1, 8) + 3
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    lone_bytes = [token for token, text in enumerate(texts) if "\ufffd" in text]  # the server fails on those
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    ours = model.generate(ids, do_sample=False, suppress_tokens=lone_bytes, **length)[0, 8:].tolist()
    assert len(set(ours)) > 3, "a model that repeats itself would prove little"

    with serving_in_llama_cpp(folder) as url:
        request = {"prompt": ids[0].tolist(), "n_predict": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        request |= {"logit_bias": [[token, False] for token in lone_bytes], "return_tokens": True}
        answer = requests.post(f"{url}/completion", json=request).json()
    assert answer.get("tokens") == ours, answer


def test_the_pruned_granite_answers_in_llama_cpp(tmp_path):
    little = ["--row_length", "256", "--max_tokens", "1024", "--max_eval_tokens", "1", "--dtype", "float32"]
    main(["prune", GRANITE, str(ROOT / "LICENSE"), str(folder := tmp_path / "pruned"), "--keep", "24", *little])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is a software licence?"}]
    with serving_in_llama_cpp(folder) as url:
        request = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
        answer = requests.post(f"{url}/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ours = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(answer)
    assert answer == tokenizer.decode(ours, skip_special_tokens=True) and "software" in answer.lower()


def test_transformers_serve_answers(tmp_path):
    model, tokenizer = perturb(tiny_moe()), tiny_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ours = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    with serving(sys.executable, "-m", "transformers.cli.transformers", "serve", "--trust-remote-code") as url:
        request = {"model": str(tmp_path), "messages": messages, "max_tokens": 8, "temperature": 0}
        answer = requests.post(f"{url}/v1/chat/completions", json=request)
    assert answer.ok, answer.text
    assert answer.json()["choices"][0]["message"]["content"] == tokenizer.decode(ours, skip_special_tokens=True)
