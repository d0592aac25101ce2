"""Timing that compares: contenders take turns, so that a drifting clock or a busy host hits them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float) -> dict[str, float]:
    """Return the median milliseconds a call, on the wall clock. In each round each runs for about `seconds`."""
    calls = {name: max(1, round(seconds / min(_time(run, 1), _time(run, 1)))) for name, run in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(contenders), len(contenders)):
            # The clock follows the power drawn, with a lag. A lead-in keeps one contender's from helping the next.
            _time(contenders[name], calls[name] // 2)
            samples[name].append(_time(contenders[name], calls[name]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def _time(run: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / max(calls, 1)
