import pytest
import torch
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS, PatchTST
from neuralforecast.utils import generate_series

from tests.libraries.checks import MARKS, TRAINER, assert_serves, train

pytestmark = MARKS

MODELS = {
    NHITS: {"mlp_units": 3 * [[8, 8]]},
    PatchTST: {
        "encoder_layers": 1,
        "n_heads": 2,
        "hidden_size": 8,
        "linear_hidden_size": 8,
        "patch_len": 4,
        "stride": 4,
        "dropout": 0.0,
        "fc_dropout": 0.0,
    },
}


@pytest.mark.parametrize("model_class", MODELS)
def test_forecaster(model_class):
    def fit(callbacks):
        settings = MODELS[model_class] | TRAINER
        model = model_class(h=4, input_size=12, max_steps=3, windows_batch_size=6, callbacks=callbacks, **settings)
        NeuralForecast([model], freq="D").fit(generate_series(4, min_length=30, max_length=40))

    run = train(fit)
    for rows in (1, 9):
        windows = {"insample_y": torch.randn(rows, 12, 1), "insample_mask": (torch.rand(rows, 12, 1) > 0.2).float()}
        assert_serves(run, windows | dict.fromkeys(["futr_exog", "hist_exog", "stat_exog"]))
