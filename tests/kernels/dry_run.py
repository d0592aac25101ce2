"""Runs the launch code on the CPU with the driver taken out, to learn which kernels a call would compile."""

from contextlib import contextmanager
from unittest import mock

from hf_moe.kernels.cuda import routing as launchers
from hf_moe.kernels.ops import copies, ffn, grouped, lora_linear, permute, routing
from hf_moe.kernels.runtime import driver, routine


class RecordingGpu:
    multiprocessors = 132

    def __init__(self, shared_bytes):
        self.shared_bytes, self.loaded, self.launched = shared_bytes, {}, []

    def load(self, shared_bytes):
        self.loaded |= shared_bytes

    def stream(self):
        return 0

    def prepare(self, source, *_):
        return source.name

    def launch(self, launches):
        self.launched += launches

    def tensor_map(self, *_):
        return bytes(128)


@contextmanager
def dry_run(backend, shared_bytes=227 * 1024):
    """CPU tensors take the path of this backend, and results are garbage. Yields the stand-in for the GPU."""
    gpu = RecordingGpu(shared_bytes)
    with (
        mock.patch.object(driver, "gpu", lambda _: gpu),
        mock.patch.object(routine, "_cache", {}),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        # torch's own operators go on to read these ids, so they must name experts.
        mock.patch.object(launchers, "empty_index", lambda *given, empty=launchers.empty_index: empty(*given).zero_()),
        mock.patch.object(copies, "backend_for", lambda _: backend),
        mock.patch.object(ffn, "backend_for", lambda _: backend),
        mock.patch.object(grouped, "backend_for", lambda _: backend),
        mock.patch.object(lora_linear, "backend_for", lambda _: backend),
        mock.patch.object(permute, "backend_for", lambda _: backend),
        mock.patch.object(routing, "backend_for", lambda _: backend),
    ):
        yield gpu
