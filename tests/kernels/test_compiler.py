"""Every kernel compiles, and the cache survives what happens to caches. NVRTC needs no GPU."""

import multiprocessing
import re
import subprocess

import pytest
import torch

from hf_moe import set_kernel_cache
from hf_moe.kernels import (
    drop_overflow,
    grouped_matmul,
    mix_activations,
    router_logits,
    scatter,
    softmax_top_k,
    sort_by_expert,
)
from hf_moe.kernels.cuda import compiler
from hf_moe.resources import resource
from tests.kernels.cases import make
from tests.kernels.dry_run import dry_run

pathfinder = pytest.importorskip("cuda.pathfinder", reason="needs cuda-bindings and NVRTC, from the dev extra")

SMALL = {"NAME": "hf_moe_small", "HEADER": "<rows.cuh>", "KERNEL": "Scatter<float,float,1>", "PARAMS_BYTES": 40}


def kernels_of(backend):
    """What layers of the usual kinds load: both dtypes, every tile, both ways of feeding them."""
    with dry_run(backend) as gpu:
        make("cpu", torch.bfloat16, 40, hidden=256, inner=256, experts=12).run()
        if backend == "sm90":
            make("cpu", torch.bfloat16, 40, hidden=128, inner=512).run()
        with torch.autocast("cpu", torch.float16):
            make("cpu", torch.float32, 40, hidden=192, inner=1152, gated=False, bias=True).run()
        with torch.no_grad():
            make("cpu", torch.bfloat16, 1).forward()
            router_logits(torch.zeros(1, 8), torch.zeros(2, 8))
        rows, weight = torch.zeros(3, 6, requires_grad=True), torch.zeros(1, 7, 6, requires_grad=True)
        grouped_matmul(rows, weight, torch.tensor([0, 3])).sum().backward()
        mix_activations(torch.zeros(3, 16), torch.zeros(3, 6, 16).half(), rows, "silu", 8)[1].sum().backward()
        index, weights, _ = softmax_top_k(rows, 2, True)
        weights.sum().backward()
        scatter(rows, sort_by_expert(drop_overflow(index, 6, 1), 6))
    return {defines["KERNEL"]: defines for defines in gpu.loaded}


@pytest.fixture(scope="module")
def kernels():
    return {"sm_90a": kernels_of("sm90"), "sm_80": kernels_of("sm80")}


def test_the_cases_reach_every_kernel(kernels):
    sources = "".join(path.read_text() for path in resource("csrc").rglob("*.cuh"))
    runnable = re.findall(
        r"^(?:template <[^\n]*>\s)?struct (\w+)(?:(?!^}).)*?(?:static void run|void finish)\(", sources, re.M | re.S
    )
    reached = set(re.findall(r"\w+", " ".join(name for some in kernels.values() for name in some)))
    assert len(runnable) == sources.count("static void run(") + sources.count("void finish(")
    assert set(runnable) <= reached


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80"])
def test_every_kernel_compiles_cleanly(kernels, architecture, tmp_path):
    for name, defines in kernels[architecture].items():
        binary, log = compiler.build(defines, architecture, "--ptxas-options=-v")
        assert not re.search("warning|Performance Loss", log, re.I), (name, log)
        # The two operations that apply the activation may be a few registers short as they finish a tile.
        spilled = int(re.search(r"(\d+) bytes spill stores", log)[1])
        assert spilled <= (128 if re.search("<Up<|<DownGradient<", name) else 0), (name, log)
        if name.startswith("Sm"):
            (tmp_path / "kernel.cubin").write_bytes(binary)
            command = [pathfinder.find_nvidia_binary_utility("nvdisasm"), "-c", tmp_path / "kernel.cubin"]
            assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            wanted = ["HGMMA", "UTMALDG"] if name.startswith("Sm90") else ["HMMA", "LDGSTS", "LDSM"]
            assert [instruction for instruction in wanted if instruction not in assembly] == [], name


@pytest.mark.parametrize("architecture", ["sm_86", "sm_89", "sm_100", "sm_120"])
def test_other_gpus_compile(kernels, architecture):
    chosen = [defines for name, defines in kernels["sm_80"].items() if name.startswith(("Sm80<Up<bf16", "Sort"))]
    assert [compiler.build(defines, architecture)[0][:4] for defines in chosen] == [b"\x7fELF"] * 2


def test_an_error_carries_the_compilers_log():
    with pytest.raises(RuntimeError, match="(?s)Scatter<float,float,1>.*disagree on this kernel's parameters"):
        compiler.build(SMALL | {"PARAMS_BYTES": 8}, "sm_80")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache in `tmp_path / "cache"`, and the list of what is then compiled."""
    build, calls = compiler.build, []
    monkeypatch.setattr(compiler, "build", lambda *arguments: calls.append(arguments) or build(*arguments))
    set_kernel_cache(tmp_path / "cache")
    yield calls
    set_kernel_cache(None)


def test_the_cache_is_keyed_by_all_that_matters(builds, monkeypatch):
    first = compiler.cubin(SMALL, "sm_80")
    assert (compiler.cubin(SMALL, "sm_80"), len(builds)) == (first, 1)
    compiler.cubin(SMALL, "sm_86")
    compiler.cubin(SMALL | {"KERNEL": "Scatter<float,float,8>"}, "sm_80")
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.cubin(SMALL, "sm_80")
    monkeypatch.setitem(compiler._sources(), b"rows.cuh", compiler._sources()[b"rows.cuh"] + b"\n")
    compiler.cubin(SMALL, "sm_80")
    assert len(builds) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_entry_is_replaced(builds, tmp_path, damage):
    first = compiler.cubin(SMALL, "sm_80")
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.cubin(SMALL, "sm_80") for _ in range(2)] == [first, first]
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_warns(builds, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="cannot write to its kernel cache"):
        assert compiler.cubin(SMALL, "sm_80").startswith(b"\x7fELF")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_fill_one_cache(builds, tmp_path):
    with multiprocessing.get_context("fork").Pool(8) as pool:
        binaries = pool.starmap(compiler.cubin, [(SMALL, "sm_80")] * 8, chunksize=1)
    assert set(binaries) == {compiler.cubin(SMALL, "sm_80")}
    assert (len(list((tmp_path / "cache").iterdir())), builds) == (1, [])
