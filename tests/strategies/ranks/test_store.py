"""Agreement between real ranks that have a short timeout and no Trainer."""

import datetime
import multiprocessing
import os
import time

import pytest
import torch.distributed as dist

from lightning_forge import ExportError, StrategyError
from lightning_forge.strategies.ranks import store
from tests.strategies.cluster import free_port

pytestmark = [pytest.mark.distributed, pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")]

TIMEOUT = 2


def on_ranks(function, size=2):
    """Return what each rank returned or raised. A rank that died gives nothing."""
    context, port = multiprocessing.get_context("fork"), free_port()
    outcomes = context.SimpleQueue()

    def run(rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
        dist.barrier()
        dist.group.WORLD.get_group_store().set_timeout(datetime.timedelta(seconds=TIMEOUT))
        dist.new_group = None  # a second group may be unable to connect where the first one did
        try:
            outcomes.put((rank, function(rank)))
        except Exception as error:
            outcomes.put((rank, error))

    processes = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
        process.kill()
    return dict(outcomes.get() for _ in iter(outcomes.empty, True))


def test_a_result_reaches_every_rank_although_rank_zero_exits_at_once():
    assert on_ranks(lambda rank: store.on_rank_zero(lambda: f"from {rank}"), size=3) == dict.fromkeys(
        range(3), "from 0"
    )


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_reaches_every_rank_and_the_ranks_stay_in_step(failing):
    def fail_and_go_on(rank):
        try:
            with store.sync_errors():
                if rank == failing:
                    raise ExportError("the cause")
        except ExportError as error:
            return str(error), store.on_rank_zero(lambda: "next")

    others = (f"Rank {failing} failed with ExportError: the cause", "next")
    assert on_ranks(fail_and_go_on, size=3) == dict.fromkeys(range(3), others) | {failing: ("the cause", "next")}


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    return "done"


def test_work_may_take_longer_than_the_timeout():
    assert on_ranks(lambda rank: store.on_rank_zero(lambda: compute(1.5 * TIMEOUT))) == {0: "done", 1: "done"}


@pytest.mark.parametrize("fault", [lambda: time.sleep(2 * TIMEOUT), lambda: os._exit(1)], ids=["stuck", "dead"])
def test_nobody_waits_for_ever(fault):
    def wait_for_rank_one(rank):
        with store.sync_errors():
            if rank == 1:
                fault()

    error = on_ranks(wait_for_rank_one)[0]
    assert isinstance(error, StrategyError)
    assert "waiting for rank 1, which has been idle for 2 s" in str(error)


def test_an_endless_loop_is_not_waited_for_either(monkeypatch):
    monkeypatch.setattr(store, "_TIMEOUTS_FOR_A_BUSY_RANK", 0.25)
    assert "rank 0, which is still busy" in str(on_ranks(lambda rank: store.on_rank_zero(lambda: compute(1.5)))[1])
