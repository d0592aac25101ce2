"""Runs the launch code on the CPU with the driver taken out, to learn which kernels a call would compile."""

from contextlib import contextmanager
from unittest import mock

from hf_moe.kernels import ffn, grouped, mixing, permute, routing
from hf_moe.kernels.cuda import driver


class RecordingGpu:
    multiprocessors = 132

    def __init__(self):
        self.loaded, self.launched = [], []

    def load(self, defines, shared_bytes):
        self.loaded.append(defines)
        return defines["NAME"]

    def stream(self):
        return 0

    def prepare(self, function, *_):
        return function

    def launch(self, launches):
        self.launched += launches

    def tensor_map(self, *_):
        return bytes(128)


@contextmanager
def dry_run(backend):
    """CPU tensors take the path of this backend, and results are garbage. Yields the stand-in for the GPU."""
    gpu = RecordingGpu()
    with (
        mock.patch.object(driver, "gpu", lambda _: gpu),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        mock.patch.object(ffn, "backend_for", lambda _: backend),
        mock.patch.object(grouped, "backend_for", lambda _: backend),
        mock.patch.object(mixing, "backend_for", lambda _: backend),
        mock.patch.object(permute, "backend_for", lambda _: backend),
        mock.patch.object(routing, "backend_for", lambda _: backend),
    ):
        yield gpu
