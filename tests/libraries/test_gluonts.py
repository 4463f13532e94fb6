import numpy as np
import pandas as pd
import torch
from gluonts.torch import DeepAREstimator, PatchTSTEstimator

from tests.libraries.checks import MARKS, TRAINER, assert_refused, assert_serves, train

pytestmark = MARKS


def fit_estimator(estimator_class, callbacks, **settings):
    series = [{"start": pd.Period("2020-01-01", "D"), "target": np.random.rand(40).astype("float32")} for _ in range(4)]
    trainer = TRAINER | {"max_epochs": 1, "callbacks": callbacks}
    sizes = {"prediction_length": 4, "context_length": 12, "batch_size": 6, "num_batches_per_epoch": 3}
    estimator_class(trainer_kwargs=trainer, **sizes, **settings).train(series)


def test_patchtst():
    settings = {"patch_len": 4, "stride": 4, "d_model": 8, "nhead": 2, "num_encoder_layers": 1, "dropout": 0.0}
    run = train(lambda callbacks: fit_estimator(PatchTSTEstimator, callbacks, **settings))
    for rows in (1, 9):
        assert_serves(run, torch.rand(rows, 12), (torch.rand(rows, 12) > 0.2).float(), method=run.module.model.forward)


def test_deepar_is_refused_because_it_samples():
    settings = {"freq": "D", "num_layers": 1, "hidden_size": 8, "dropout_rate": 0.0, "lags_seq": [1, 2]}
    run = train(lambda callbacks: fit_estimator(DeepAREstimator, callbacks, **settings))
    assert_refused(run, "random")
