"""Which implementation runs: the setting, and what it means on a device."""

_choice = "auto"


class use_kernels:  # noqa: N801
    """Choose the kernels for this process, or for a `with` block."""

    def __init__(self, choice: str) -> None:
        global _choice
        self._before, _choice = _choice, choice

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        global _choice
        _choice = self._before
