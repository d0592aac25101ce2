"""The folders that lie beside the package in a checkout, and inside it in a wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent


def resource(path: str) -> Path:
    """Locate a shipped file or folder by its path in the repository, such as "csrc" or "recipes/gpt2.yaml"."""
    return _ROOT / path
