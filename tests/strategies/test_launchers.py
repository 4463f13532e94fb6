"""Ranks started the way users start them, and failures on one of them."""

import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from lightning_forge import Export, ExportError, ForgeError, MaterializeError, MetaInit
from tests.helpers import child_environment, run_python
from tests.strategies import models
from tests.strategies.cluster import free_port
from tests.strategies.conftest import ACCELERATORS
from tests.strategies.launched import FailsOnRankOne
from tests.strategies.runs import all_three, assert_all_three_work, assert_file_is, eager, fit

SCRIPT = ("-m", "tests.strategies.launched")


def stored(rank):
    return pickle.loads(Path(f"run{rank}.pickle").read_bytes())


def test_ddp_with_different_seeds(two_ranks):
    class_ = models.Flat  # every tensor of it is one that DDP copies from rank zero
    assert_all_three_work(two_ranks.run(fit, "ddp", all_three(preflight=True), class_, seed_by_rank=True), class_)


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("strategy", ["ddp_spawn", pytest.param("ddp_fork", marks=pytest.mark.slow)])
def test_reports_reach_the_parent_process(strategy, accelerator):
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 CUDA devices")
    run_python(*SCRIPT, strategy, 2, 1, TEST_ACCELERATOR=accelerator)
    run, (built, compiled, exported) = stored(0)
    expected, module = eager(accelerator=accelerator)
    assert built is not None
    assert compiled.graphs
    assert exported.passed
    assert run.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert_file_is(module)


@pytest.mark.slow
@pytest.mark.distributed
def test_two_torchrun_nodes():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", *SCRIPT, "forge_fsdp2", "1", "2"], env=child_environment())
        for node in range(2)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_all_three_work([stored(rank)[0] for rank in range(2)], shards=2)


@pytest.mark.slow
@pytest.mark.distributed
def test_a_failure_on_one_rank_ends_the_script_with_its_cause():
    done = run_python(*SCRIPT, "forge_fsdp2", 2, 1, "fault", check=False, timeout=200)
    assert done.returncode
    assert "Rank 1 failed with OSError: the disk of rank one" in done.stderr


def failure_despite_warnings(*args):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*the export after it may fail")
        return failure_of(*args)


def failure_of(*args, **kwargs):
    with pytest.raises((ForgeError, OSError)) as caught:
        fit(*args, **kwargs)
    return caught.type, str(caught.value)


def fails_on_rank_one(name, tensor):
    if torch.distributed.get_rank() == 1:
        raise OSError("the disk of rank one")


@pytest.mark.parametrize("strategy", ["ddp", "forge_fsdp2", "forge_fsdp"])
def test_a_failure_while_building_reaches_every_rank(two_ranks, strategy):
    for callback, model in [(MetaInit(), FailsOnRankOne), (MetaInit(on_tensor=fails_on_rank_one), models.CallsChild)]:
        for _, message in two_ranks.run(failure_of, strategy, [callback], model):
            assert "the disk of rank one" in message
    for kind, message in two_ranks.run(failure_of, strategy, [MetaInit(weights="nowhere.ckpt")]):
        assert kind is MaterializeError
        assert "nowhere.ckpt" in message


class Unexportable(models.CallsChild):
    def forward(self, tokens):
        logits = self.net(tokens)
        return logits + logits.median()  # ONNX has no such operator

    def logits(self, tokens):
        return self(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "forge_fsdp2"])
@pytest.mark.parametrize("preflight", [True, False])
def test_a_failed_export_reaches_every_rank(two_ranks, strategy, preflight):
    callbacks = [MetaInit(), Export("model.onnx", preflight=preflight)]
    assert [kind for kind, _ in two_ranks.run(failure_despite_warnings, strategy, callbacks, Unexportable)] == [
        ExportError
    ] * 2
    assert not Path("model.onnx").exists()
