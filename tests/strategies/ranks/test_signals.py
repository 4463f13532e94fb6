"""A preempted job ends or requeues as it does without the callbacks."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_forge import Compile, Export, ForgeModelParallelStrategy
from tests.callbacks.export.test_validation import Validated
from tests.callbacks.export_models import loader
from tests.helpers import make_trainer
from tests.strategies import models
from tests.strategies.runs import fit


class Signalled(models.BuiltInInit):
    """Rank zero signals every rank, once, at the first forward pass for which `is_due` holds."""

    number = signal.SIGTERM

    def setup(self, stage):
        self.example_input_array = models.TOKENS[0]
        Path(f"pid{self.global_rank}").write_text(str(os.getpid()))

    def is_due(self):
        return torch.compiler.is_exporting()

    def forward(self, tokens):
        if self.is_due():
            self.signal_once()
        return self.net(tokens)

    def signal_once(self):
        if Path("pid0").read_text() == str(os.getpid()) and not Path("sent").exists():
            Path("sent").touch()
            time.sleep(0.5)  # until the others are waiting
            pids = [int(path.read_text()) for path in sorted(Path().glob("pid*"))]
            for pid in pids[1:] if self.number == signal.SIGTERM else ():  # Lightning's launcher repeats SIGTERM
                os.kill(pid, self.number)
                time.sleep(0.5)
            for pid in reversed(pids):
                os.kill(pid, self.number)

    def logits(self, tokens):
        return self(tokens)


def ends_by_sigterm(strategy, callback, model):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SIGTERMException):
        fit(strategy, [callback], model, limit_val_batches=0)
    return signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("strategy", ["ddp", "forge_fsdp2"])
def test_sigterm_during_the_preflight(two_ranks, strategy):
    assert two_ranks.run(ends_by_sigterm, strategy, Export("model.pt2"), Signalled) == [True, True]
    assert Path("sent").exists()


class Requeued(Signalled):
    number = signal.SIGUSR1


def fit_under_slurm(strategy, callback, model):
    rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": size, "SLURM_NTASKS_PER_NODE": size, "SLURM_NODEID": "0"}
    slurm |= {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "PATH": f"{os.getcwd()}:{os.environ['PATH']}"}
    with mock.patch.dict(os.environ, slurm):
        return fit(strategy, [callback], model, plugins=SLURMEnvironment(), limit_train_batches=1)


@pytest.fixture
def assert_requeued_whole():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    torch.manual_seed(0)
    expected = models.BuiltInInit().state_dict()

    def check():
        assert Path("requeued").read_text() == "requeue 7\n"
        saved = torch.load("hpc_ckpt_1.ckpt", weights_only=True)["state_dict"]
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)

    return check


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The `srun` command is available")
def test_slurm_requeues_from_the_preflight_with_the_real_weights(assert_requeued_whole):
    fit_under_slurm("auto", Export("model.pt2"), Requeued)
    assert_requeued_whole()


def sharded_into_one_file():
    return ForgeModelParallelStrategy(save_distributed_checkpoint=False)


def test_slurm_requeues_a_sharded_run_from_the_preflight(two_ranks, assert_requeued_whole):
    two_ranks.run(fit_under_slurm, sharded_into_one_file, Export("model.pt2"), Requeued)
    assert_requeued_whole()


class SignalledAtTheEnd(Signalled):
    has_trained = False

    def on_train_end(self):
        self.has_trained = True

    def is_due(self):
        return self.has_trained


class RequeuedAtTheEnd(SignalledAtTheEnd):
    number = signal.SIGUSR1


@pytest.mark.parametrize("strategy", ["ddp", "forge_fsdp2"])
def test_sigterm_during_the_final_export_leaves_the_weights(two_ranks, strategy):
    export = Export("model.pt2", preflight=False)
    assert two_ranks.run(ends_by_sigterm, strategy, export, SignalledAtTheEnd) == [True, True]
    assert len(list(Path().glob("before-export-*.ckpt"))) == 1
    assert not list(Path().glob("*model.pt2*")) + list(Path().glob(".export-*"))


@pytest.mark.parametrize("strategy", ["ddp", sharded_into_one_file])
@pytest.mark.usefixtures("assert_requeued_whole")
def test_slurm_requeues_from_the_final_export_which_then_goes_on(two_ranks, strategy):
    two_ranks.run(fit_under_slurm, strategy, Export("model.pt2", preflight=False), RequeuedAtTheEnd)
    assert Path("requeued").read_text() == "requeue 7\n"
    saved = torch.load("hpc_ckpt_1.ckpt", weights_only=True)
    torch.manual_seed(0)  # for its unsaved buffer
    (model := models.BuiltInInit()).load_state_dict(saved["state_dict"])
    assert saved["global_step"] > 0
    torch.testing.assert_close(
        torch.export.load("model.pt2").module()(models.TOKENS[0]), model.eval().net(models.TOKENS[0])
    )
    assert not list(Path().glob("before-export-*"))


@pytest.mark.heavy
@pytest.mark.parametrize("in_validation", [False, True])
def test_ctrl_c_during_the_final_export_ends_the_run_as_in_training(in_validation):
    class Interrupted(Validated):
        def forward(self, x):
            is_validating = self.trainer.state.fn == "validate"
            if Path("trained").exists() and is_validating == in_validation:
                signal.raise_signal(signal.SIGINT)
            return super().forward(x)

        def on_train_end(self):
            Path("trained").touch()

    seen = []
    watcher = LambdaCallback(on_exception=lambda trainer, module, error: seen.append(type(error)))
    trainer = make_trainer(Export("m.pt", validate=True, preflight=False), watcher)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit, match="1"):
            trainer.fit(Interrupted(), loader())
    finally:
        after = signal.signal(signal.SIGINT, before)
    assert (seen, after) == ([KeyboardInterrupt], signal.default_int_handler)
    assert [path.suffix for path in Path().iterdir() if path.name != "trained"] == [".ckpt"]


def signal_this_rank(number):
    sent = Path(f"sent{os.getpid()}")
    if not sent.exists():
        sent.touch()
        signal.raise_signal(number)


@torch.library.custom_op("forge_tests::signalling_copy", mutates_args=())
def signalling_copy(tokens: torch.Tensor, number: int) -> torch.Tensor:
    """Copy `tokens`. Tracing this operator raises the signal, so the handler runs under the tracer's modes."""
    return tokens.clone()


@signalling_copy.register_fake
def _(tokens, number):
    signal_this_rank(number)
    return torch.empty_like(tokens)


class SignalledWhileTraced(models.BuiltInInit):
    """Each rank gets the signal while its step is traced."""

    number = int(signal.SIGTERM)

    def logits(self, tokens):
        return self.net(signalling_copy(tokens, self.number))


class RequeuedWhileTraced(SignalledWhileTraced):
    number = int(signal.SIGUSR1)


def test_sigterm_while_compiling(two_ranks):
    assert (
        two_ranks.run(ends_by_sigterm, "ddp", Compile(backend="eager", regions="steps"), SignalledWhileTraced)
        == [True] * 2
    )


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The `srun` command is available")
def test_slurm_requeues_while_compiling_with_the_real_weights(assert_requeued_whole):
    assert (
        fit_under_slurm("auto", Compile(backend="eager", regions="steps"), RequeuedWhileTraced).graphs == 2
    )  # training, validation
    assert_requeued_whole()
