"""Real ranks on loopback that stay up between tests, because starting one takes longer than most tests."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

from tests.helpers import child_environment


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    """Runs a function on every rank, in processes that look to Lightning as if `torchrun` had started them."""

    def __init__(self, size, accelerator, folder):
        self.accelerator = accelerator
        self.size, self.folder, self.workers, self.jobs = size, folder, [], 0

    def _start(self):
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
            "GROUP_RANK": "0",
            "TORCHELASTIC_RUN_ID": "tests",
            "TEST_ACCELERATOR": self.accelerator,
            "DS_ACCELERATOR": self.accelerator,
        }
        for rank in range(self.size):
            environment = child_environment(RANK=str(rank), LOCAL_RANK=str(rank), **shared)
            with open(self.folder / f"rank{rank}.log", "w") as log:
                command = [sys.executable, "-X", "faulthandler", "-m", __name__]
                self.workers.append(
                    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
                )

    def run(self, function, *args, **kwargs):
        """Return what each rank returned. An error on any rank fails the test."""
        if not self.workers:
            self._start()
        self.jobs += 1
        self._signal(signal.SIGCONT)
        answers = [self.folder / f"job{self.jobs}-rank{rank}" for rank in range(self.size)]
        for worker, answer in zip(self.workers, answers, strict=True):
            pickle.dump((os.getcwd(), answer, pickle.dumps((function, args, kwargs))), worker.stdin)
            worker.stdin.flush()
        try:
            outcomes = self._collect(answers)
        except BaseException:
            self.stop()
            raise
        self._signal(signal.SIGSTOP)  # every gloo group that a test has left behind goes on polling
        for rank, (failure, _) in enumerate(outcomes):
            assert failure is None, f"rank {rank}:\n{failure}"
        return [result for _, result in outcomes]

    def _signal(self, number):
        if self.accelerator == "cpu":
            for worker in self.workers:
                worker.send_signal(number)

    def _collect(self, answers):
        outcomes, failure, deadline = {}, None, time.monotonic() + int(os.environ.get("PATIENCE", 400))
        while len(outcomes) < self.size:
            for rank, answer in enumerate(answers):
                if rank not in outcomes and answer.exists():
                    outcomes[rank] = pickle.loads(answer.read_bytes())
                    if outcomes[rank][0]:  # the others may be waiting for this rank
                        failure, deadline = f"rank {rank}:\n{outcomes[rank][0]}", time.monotonic() + 10
                log = self.folder / f"rank{rank}.log"
                assert self.workers[rank].poll() is None, f"rank {rank} died:\n{log.read_text()[-3000:]}"
            assert time.monotonic() < deadline, failure or "the ranks hang"
            time.sleep(0.05)
        return [outcomes[rank] for rank in range(self.size)]

    def stop(self):
        for worker in self.workers:
            worker.kill()
            worker.stdin.close()
            worker.wait()
        self.workers = []


def serve():
    from lightning_forge.errors import ForgeWarning

    while sys.stdin.buffer.peek(1):
        folder, answer, job = pickle.load(sys.stdin.buffer)
        os.chdir(folder)
        os.environ.pop("PL_GLOBAL_SEED", None)
        try:
            function, args, kwargs = pickle.loads(job)
            with warnings.catch_warnings():
                warnings.simplefilter("error", ForgeWarning)
                outcome = (None, function(*args, **kwargs))
        except BaseException:
            outcome = (traceback.format_exc(), None)
        Path(f"{answer}.partial").write_bytes(pickle.dumps(outcome))
        os.replace(f"{answer}.partial", answer)


if __name__ == "__main__":
    serve()
