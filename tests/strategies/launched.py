"""A user's script: `python -m tests.strategies.launched STRATEGY DEVICES NODES [FAULT]`. Lightning starts the ranks."""

import os
import pickle
import sys
from pathlib import Path

from lightning_forge import Compile, Export, MetaInit
from tests.strategies import models
from tests.strategies.runs import all_three, fit


class FailsOnRankOne(models.CallsChild):
    def configure_model(self):
        super().configure_model()
        if self.global_rank == 1:
            raise OSError("the disk of rank one")


def main(strategy, devices, nodes, fault=False):
    callbacks = all_three()
    model = FailsOnRankOne if fault else models.CallsChild
    run = fit(strategy, callbacks, model, devices=int(devices), num_nodes=int(nodes))
    reports = [callback.report for callback in callbacks if isinstance(callback, MetaInit | Compile)]
    reports += next(callback.reports for callback in callbacks if isinstance(callback, Export))
    Path(f"run{os.environ.get('RANK', os.environ.get('LOCAL_RANK', 0))}.pickle").write_bytes(
        pickle.dumps((run, reports))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
