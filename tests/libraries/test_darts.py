import numpy as np
import pytest
from darts import TimeSeries
from darts.models import NBEATSModel, TCNModel
from darts.utils.data.torch_datasets.utils import ModuleStage

from lightning_forge import ExportReport
from tests.libraries.checks import MARKS, PATH, TRAINER, arguments_of_forward, assert_serves, train

pytestmark = MARKS

MODELS = {
    NBEATSModel: {"num_stacks": 2, "num_layers": 1, "layer_widths": 8},
    TCNModel: {"num_filters": 4, "num_layers": 2, "dropout": 0.0, "weight_norm": True},
}


def series(length):
    return TimeSeries.from_values(np.random.randn(length, 2).astype("float32"))


@pytest.mark.parametrize("model_class", MODELS)
def test_forecaster(model_class):
    models = []

    def fit(callbacks):
        trainer = TRAINER | {"callbacks": callbacks}
        model = model_class(
            8, 4, n_epochs=1, batch_size=6, random_state=0, pl_trainer_kwargs=trainer, **MODELS[model_class]
        )
        models.append(model.fit(series(29)))

    run = train(fit)
    for count in (1, 9):
        fresh = [series(12) for _ in range(count)]
        (call,) = arguments_of_forward(run.module, lambda fresh=fresh: models[-1].predict(4, fresh, batch_size=16))
        # In this stage a TCN also returns the steps before its forecast.
        assert "x_in_stage=ModuleStage.VALIDATE" in str(ExportReport.load(PATH))
        assert_serves(run, call.replace(stage=ModuleStage.VALIDATE))
