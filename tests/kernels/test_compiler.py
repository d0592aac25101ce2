"""Every kernel compiles, and the cache survives what happens to caches. NVRTC needs no GPU."""

import multiprocessing
import re
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from cuda import pathfinder

from hf_moe import set_kernel_cache
from hf_moe.kernels import drop_overflow, grouped_matmul, router_logits, scatter, softmax_top_k, sort_by_expert
from hf_moe.kernels.ops.copies import Copier
from hf_moe.kernels.ops.routing import find_highest
from hf_moe.kernels.runtime import compiler
from hf_moe.resources import resource
from tests.kernels.cases import interleaved, make
from tests.kernels.dry_run import dry_run

SMALL = compiler.Source("hf_moe_small", "rows.cuh", "Scatter<float,float,1>", 40, (("rows", 8, 8),))
SHARED_BYTES = {"sm_90a": 227 * 1024, "sm_80": 163 * 1024, "sm_86": 99 * 1024}


def kernels_of(architecture):
    """What layers of the usual kinds load, with the shared memory of each: both dtypes, every tile and format."""
    hopper = architecture == "sm_90a"
    with dry_run("sm90" if hopper else "sm80", SHARED_BYTES[architecture]) as gpu:
        make("cpu", torch.bfloat16, 40, hidden=256, inner=256, experts=12).run()
        Copier([torch.zeros(1)])
        if hopper:
            with torch.autocast("cpu", torch.float16):
                make("cpu", torch.float32, 40, hidden=192, inner=1152, gated=False, bias=True).run()
            make("cpu", torch.bfloat16, 40, hidden=384, inner=256, bias=True).run()
            make("cpu", torch.bfloat16, 40, activation=interleaved).quantize("nf4").adapt().run()
            with torch.no_grad():
                make("cpu", torch.bfloat16, 1).quantize("fp8").forward()
                make("cpu", torch.bfloat16, 1).quantize("int4").forward()
                make("cpu", torch.bfloat16, 200, experts=40).quantize("nf4").adapt(4, names=["up"]).forward()
                router_logits(torch.zeros(1, 8), torch.zeros(2, 8))
            rows, weight = torch.zeros(3, 6, requires_grad=True), torch.zeros(1, 7, 6, requires_grad=True)
            grouped_matmul(rows, weight, torch.tensor([0, 3])).sum().backward()
            index, weights, _ = softmax_top_k(rows, 2, True)
            weights.sum().backward()
            find_highest(rows.detach(), 2)
            scatter(rows, sort_by_expert(drop_overflow(index, 6, 1), 6))
        else:
            with torch.no_grad():
                make("cpu", torch.bfloat16).quantize("mxfp4").adapt(names=["down"]).forward()
                make("cpu", torch.bfloat16).quantize("nvfp4").adapt(names=["down"]).forward()
    return gpu.loaded


@pytest.fixture(scope="module")
def kernels():
    return {architecture: kernels_of(architecture) for architecture in SHARED_BYTES}


def test_the_cases_reach_every_kernel(kernels):
    sources = "".join(path.read_text() for path in resource("csrc").rglob("*.cuh"))
    runnable = re.findall(
        r"^(?:template <[^\n]*>\s)?struct (\w+)(?:(?!^}).)*?(?:static void run|void epilogue)\(", sources, re.M | re.S
    )
    reached = set(re.findall(r"\w+", " ".join(source.kernel for some in kernels.values() for source in some)))
    assert len(runnable) == sources.count("static void run(") + sources.count("void epilogue(")
    assert set(runnable) <= reached


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_80"])
def test_every_kernel_compiles_cleanly(kernels, architecture, tmp_path):
    for source in kernels[architecture]:
        name, (binary, log) = source.kernel, compiler.build(source, architecture, "--ptxas-options=-v")
        assert not re.search("warning|Performance Loss", log, re.I), (name, log)
        # The operations that apply the activation may be some registers short in their epilogue.
        spilled = int(re.search(r"(\d+) bytes spill stores", log)[1])
        assert spilled <= (384 if re.search("<Up<|<DownGradient<|FewTokens", name) else 0), (name, log)
        if name.startswith("Sm"):
            (tmp_path / "kernel.cubin").write_bytes(binary)
            command = [pathfinder.find_nvidia_binary_utility("nvdisasm"), "-c", tmp_path / "kernel.cubin"]
            assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            wanted = ["HGMMA", "UTMALDG"] if name.startswith("Sm90") else ["HMMA", "LDGSTS", "LDSM"]
            assert [instruction for instruction in wanted if instruction not in assembly] == [], name
            if name.startswith("Sm90") and "YIELD" in assembly:  # a warp may be split, and one lane releases for all
                consumer = assembly[assembly.index("USETMAXREG.TRY_ALLOC") : assembly.index("USETMAXREG.DEALLOC")]
                order = re.findall(r"TRYWAIT|WARPSYNC|BRA.DIV|BAR.SYNC|WARPGROUP|SYNCS.ARRIVE", consumer)
                assert "TRYWAIT" in order, name
                assert ("TRYWAIT", "SYNCS.ARRIVE") not in pairwise(order), name
            if name.startswith("Sm90") and "LDGSTS" in assembly:  # wgmma sees what cp.async wrote only after a fence
                after_copies = assembly[assembly.rindex("LDGSTS") :]
                assert re.search(r"DEPBAR|FENCE.VIEW.ASYNC|SYNCS.ARRIVE", after_copies)[0] == "DEPBAR", name
                assert re.search(r"FENCE.VIEW.ASYNC|SYNCS.ARRIVE", after_copies)[0] == "FENCE.VIEW.ASYNC", name


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_a_gemm_fits_its_gpu_and_has_stages_to_overlap(kernels, architecture):
    gemms = [shared for source, shared in kernels[architecture].items() if source.kernel.startswith("Sm")]
    assert all(SHARED_BYTES[architecture] / 2 < shared <= SHARED_BYTES[architecture] for shared in gemms)


@pytest.mark.parametrize("architecture", ["sm_86", "sm_89", "sm_100", "sm_120"])
def test_other_gpus_compile(kernels, architecture):
    chosen = [next(s for s in kernels["sm_86"] if s.kernel.startswith(start)) for start in ("Sm80<Linear", "Sort")]
    assert [compiler.build(source, architecture)[0][:4] for source in chosen] == [b"\x7fELF"] * 2


@pytest.mark.parametrize(
    ("capability", "target"),
    [
        ((9, 0), "sm_90a"),
        ((12, 0), "sm_120"),
        ((10, 3), "compute_100"),
        ((11, 0), "compute_100"),
        ((12, 1), "compute_120"),
    ],
)
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(capability, target, monkeypatch):
    monkeypatch.setattr(compiler._nvrtc(), "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 89, 90, 100, 120]))
    assert compiler.architecture(capability) == target
    assert compiler.build(SMALL, target)[0].startswith(b"\x7fELF" if target.startswith("sm") else b"//")


@pytest.mark.parametrize(
    ("platform", "cuda", "advice"), [("win32", "12.8", "Windows.*nvrtc-cu12"), ("linux", "13.0", "==13")]
)
def test_a_missing_nvrtc_says_what_to_install(platform, cuda, advice, monkeypatch):
    monkeypatch.setattr(compiler._nvrtc(), "nvrtcVersion", lambda: 1 / 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(compiler, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(ImportError, match=advice):
        compiler._nvrtc.__wrapped__()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"params_bytes": 8}, "size of the parameters"), ({"fields": (("rows", 0, 8),)}, "parameter.*rows")],
)
def test_parameters_that_python_lays_out_wrongly_do_not_compile(change, message):
    with pytest.raises(RuntimeError, match=f"(?s)Scatter<float,float,1>.*disagree on the {message}"):
        compiler.build(SMALL._replace(**change), "sm_80")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache in `tmp_path / "cache"`, and the list of what is then compiled."""
    build, calls = compiler.build, []
    monkeypatch.setattr(compiler, "build", lambda *arguments: calls.append(arguments) or build(*arguments))
    set_kernel_cache(tmp_path / "cache")
    yield calls
    set_kernel_cache(None)


def test_the_cache_is_keyed_by_all_that_matters(builds, monkeypatch):
    first = compiler.binary(SMALL, "sm_80")
    assert (compiler.binary(SMALL, "sm_80"), len(builds)) == (first, 1)
    compiler.binary(SMALL, "sm_86")
    compiler.binary(SMALL._replace(kernel="Scatter<float,float,8>"), "sm_80")
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.binary(SMALL, "sm_80")
    monkeypatch.setitem(compiler._sources(), b"rows.cuh", compiler._sources()[b"rows.cuh"] + b"\n")
    compiler.binary(SMALL, "sm_80")
    assert len(builds) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_entry_is_replaced(builds, tmp_path, damage):
    first = compiler.binary(SMALL, "sm_80")
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.binary(SMALL, "sm_80") for _ in range(2)] == [first, first]
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_warns(builds, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="cannot write to its kernel cache"):
        assert compiler.binary(SMALL, "sm_80").startswith(b"\x7fELF")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_fill_one_cache(builds, tmp_path):
    with multiprocessing.get_context("fork").Pool(8) as pool:
        binaries = pool.starmap(compiler.binary, [(SMALL, "sm_80")] * 8, chunksize=1)
    assert set(binaries) == {compiler.binary(SMALL, "sm_80")}
    assert (len(list((tmp_path / "cache").iterdir())), builds) == (1, [])
