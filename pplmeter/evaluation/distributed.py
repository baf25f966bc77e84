"""Collective operations among the processes that torchrun started."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

lazy from torch import distributed

from pplmeter.errors import PplmeterError, warn, wrap_errors
from pplmeter.options import is_distributed_launch

RENDEZVOUS_TIMEOUT = timedelta(minutes=2)
RENDEZVOUS_WARNING_SECONDS = 5
COLLECTIVE_TIMEOUT = timedelta(days=1)  # a process waits while another runs its windows


def join_process_group() -> None:
    """Connect to the other processes that the environment announces."""
    expected = (
        f"WORLD_SIZE is {os.environ['WORLD_SIZE']} and RANK is {os.environ['RANK']}"
    )
    advice = "unset WORLD_SIZE to run alone"
    message = f"{expected}, so waiting for the other processes; {advice}"
    timer = threading.Timer(RENDEZVOUS_WARNING_SECONDS, warn, [message])
    timer.start()
    try:
        with wrap_errors(f"{expected}, but no other process joined ({advice})"):
            distributed.init_process_group("gloo", timeout=RENDEZVOUS_TIMEOUT)
    finally:
        timer.cancel()
    atexit.register(distributed.destroy_process_group)


@cache
def get_cpu_group(default_group: object) -> Any:
    """Return a gloo group of all processes in `default_group`, with a long timeout.

    A group that the caller made may use NCCL, whose default timeout is ten minutes.
    """
    return distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


class DistributedContext:
    """Process `rank` of `world_size`. All processes make the same calls, in order."""

    def __init__(self, is_enabled: bool) -> None:
        self.rank, self.world_size = 0, 1
        is_launched = is_distributed_launch()
        if is_enabled and (is_launched or "torch.distributed" in sys.modules):
            if is_launched and not distributed.is_initialized():
                join_process_group()
            if distributed.is_available() and distributed.is_initialized():
                self.rank = distributed.get_rank()
                self.world_size = distributed.get_world_size()
                self.group = get_cpu_group(distributed.group.WORLD)
        self.is_main_process = self.rank == 0

    def all_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Return the result of `function` in each process. If one raises, all do."""
        if self.world_size == 1:
            return [function()]
        try:
            local_result: T | PplmeterError = function()
        except PplmeterError as error:
            local_result = error
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, local_result, self.group)
        for result in results:
            if isinstance(result, PplmeterError):
                raise result
        return results

    def run_on_main_process(self, function: Callable[[], object]) -> None:
        """Call `function` in process 0, while the others wait."""

        def call_if_main() -> None:
            if self.is_main_process:
                function()

        self.all_gather(call_if_main)

    def barrier(self) -> None:
        self.all_gather(lambda: None)
