import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
from pytorch_forecasting import NHiTS, TemporalFusionTransformer, TimeSeriesDataSet

from tests.libraries.checks import MARKS, TRAINER, assert_serves, train

pytestmark = MARKS


def table():
    shops, days = np.repeat(["a", "b", "c"], 24), np.tile(np.arange(24), 3)
    return pd.DataFrame({"shop": shops, "day": days, "price": np.random.rand(72), "sales": np.random.randn(72)})


def dataset(**settings):
    return TimeSeriesDataSet(
        table(),
        time_idx="day",
        target="sales",
        group_ids=["shop"],
        max_encoder_length=8,
        max_prediction_length=4,
        static_categoricals=["shop"],
        time_varying_known_reals=["price"],
        time_varying_unknown_reals=["sales"],
        **settings,
    )


@pytest.mark.parametrize(
    ("model_class", "lengths"),
    [(TemporalFusionTransformer, {"min_encoder_length": 4}), (NHiTS, {})],
    ids=["TemporalFusionTransformer", "NHiTS"],
)
def test_forecaster(model_class, lengths):
    data = dataset(**lengths)

    def fit(callbacks):
        model = model_class.from_dataset(data, hidden_size=8, dropout=0.0)
        trainer = pl.Trainer(max_steps=3, callbacks=callbacks, enable_checkpointing=False, **TRAINER)
        trainer.fit(model, data.to_dataloader(batch_size=6))

    run = train(fit)
    fresh = TimeSeriesDataSet.from_dataset(data, table())
    for rows in (1, 1, 2, 9):
        x, _ = next(iter(fresh.to_dataloader(batch_size=rows)))
        assert_serves(run, x)
