"""CUDA C++ to machine code, by NVRTC, through a cache on disk that any number of processes may share."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from hf_moe.resources import resource

_DIGEST_BYTES = hashlib.sha256().digest_size
_cache_folder: Path | None = None


def set_kernel_cache(folder: str | os.PathLike[str] | None) -> None:
    """Keep compiled kernels in `folder`. None restores the default, `$HF_MOE_CACHE` or else `~/.cache/hf_moe`."""
    global _cache_folder
    _cache_folder = None if folder is None else Path(folder).expanduser()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hf_moe")
    return _cache_folder or Path(os.path.expanduser(os.environ.get("HF_MOE_CACHE") or default))


def cubin(defines: dict[str, object], architecture: str) -> bytes:
    """Return csrc/entry.cu, built with these macros for an architecture such as "sm_90a"."""
    options = _options(defines, architecture)
    key = hashlib.sha256(repr((_sources(), options, nvrtc_version())).encode()).hexdigest()
    path = cache_folder() / f"{defines['NAME']}-{key[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            return stored[:-_DIGEST_BYTES]
    binary, _ = build(defines, architecture)
    try:
        _publish(path, binary + hashlib.sha256(binary).digest())
    except OSError as error:
        warnings.warn(
            f"hf_moe cannot write to its kernel cache {path.parent} ({error.strerror}), so every process will compile "
            "again. Choose another folder with hf_moe.set_kernel_cache or HF_MOE_CACHE.",
            stacklevel=1,
        )
    return binary


def build(defines: dict[str, object], architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """Compile, whatever the cache holds. Returns the cubin and the compiler's log."""
    nvrtc = _nvrtc()
    headers = dict(_sources())
    entry = headers.pop(b"entry.cu")
    options = [option.encode() for option in (*_options(defines, architecture), *extra_options)]
    _, program = nvrtc.nvrtcCreateProgram(entry, b"entry.cu", len(headers), list(headers.values()), list(headers))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(
                f"NVRTC could not compile {defines['KERNEL']} for {architecture} ({status.name}):\n{text}"
            )
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def nvrtc_version() -> tuple[int, int]:
    return tuple(_nvrtc().nvrtcVersion()[1:])


def _options(defines: dict[str, object], architecture: str) -> list[str]:
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--device-as-default-execution-space"]
    if os.environ.get("HF_MOE_BOUNDED_WAITS"):  # for work on the kernels: a deadlock then traps
        options.append("-DBOUNDED_WAITS")
    return options + [f"-D{name}={value}" for name, value in defines.items()]


def _publish(path: Path, content: bytes) -> None:
    """Write beside the path and rename, so that a reader sees the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


@cache
def _sources() -> dict[bytes, bytes]:
    root = resource("csrc")
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in sorted(root.rglob("*.cu*"))}


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except Exception as error:  # cuda-bindings has raised several kinds for a missing library
        raise ImportError(
            f"hf_moe compiles its kernels with NVRTC, which did not load ({error}). CUDA builds of torch bring it; "
            'otherwise `pip install cuda-bindings nvidia-cuda-nvrtc`, or call hf_moe.use_kernels("torch").'
        ) from error
    return nvrtc
