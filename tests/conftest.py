import gc
import os
import tempfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

ROOT = Path(__file__).parent.parent
GPU_MARKS = ("gpu", "multi_gpu")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the selected GPU tests where they cannot run")
    parser.addoption("--card", choices=["rtx", "a100"], help="run the GPU tests as on this card; see other_cards.py")
    parser.addoption("--no-skips", action="store_true", help="fail any test that would skip, but for want of a GPU")
    parser.addoption("--sweep", action="store_true", help="convert every model type, not just a few")
    parser.addoption("--data-dir", type=Path, default=ROOT.parent / "shared" / "data", help="a folder of real text")


def pytest_configure(config):
    # Child processes test this checkout, whatever their working directory and whatever is installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each test to the Hub.
    # Tokenized test data stays out of the user's cache.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["HF_DATASETS_CACHE"] = cache.name


def pytest_collection_finish():
    gc.freeze()  # every Trainer collects garbage, and would walk all that has been imported


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _needs_gpu(item) and not torch.cuda.device_count():
        give_up = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        give_up("needs a CUDA device")


def _needs_gpu(item):
    return any(map(item.get_closest_marker, GPU_MARKS))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if _needs_gpu(item) else _fail_if_skipped(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, which --no-skips makes a failure"
    return report


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once on the CPU and once, marked `gpu`, on CUDA."""
    return request.param


@pytest.fixture(scope="session")
def data_dir(request):
    """The folder with shakespeare.txt, wikitext2-{valid,test}.txt and gsm8k-{train,test}.jsonl."""
    folder = request.config.getoption("--data-dir")
    if not folder.is_dir():
        pytest.skip(f"no real text in {folder}; name its folder with --data-dir=FOLDER")
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def _no_kernel_from_the_hub():
    """PEFT imports bitsandbytes, which on some CPUs asks the Hub for a kernel, and does without if that fails."""
    refusal = patch("kernels.get_kernel", side_effect=OSError("tests take no kernel from the Hub"))
    with refusal if find_spec("kernels") else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def _other_card(request):
    with pytest.MonkeyPatch.context() as patcher:
        if card := request.config.getoption("--card"):
            from tests.other_cards import imitate  # most runs need not import hf_moe here

            imitate(card, patcher)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
