import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import FTTransformerConfig, GANDALFConfig

from tests.libraries.checks import MARKS, assert_serves, train

pytestmark = MARKS

MODELS = {
    FTTransformerConfig: {
        "input_embed_dim": 8,
        "num_heads": 2,
        "num_attn_blocks": 1,
        "attn_dropout": 0.0,
        "add_norm_dropout": 0.0,
        "ff_dropout": 0.0,
    },
    GANDALFConfig: {"gflu_stages": 2},
}


def table(rows):
    numbers = pd.DataFrame(np.random.randn(rows, 3), columns=["a", "b", "c"])
    return numbers.assign(color=np.resize(["red", "green", "blue"], rows), label=np.arange(rows) % 2)


@pytest.mark.parametrize("config_class", MODELS)
def test_classifier(config_class):
    def fit(callbacks):
        model = TabularModel(
            data_config=DataConfig(target=["label"], continuous_cols=["a", "b", "c"], categorical_cols=["color"]),
            model_config=config_class(task="classification", embedding_dropout=0.0, **MODELS[config_class]),
            optimizer_config=OptimizerConfig(),
            trainer_config=TrainerConfig(batch_size=6, max_epochs=1, accelerator="cpu", progress_bar="none"),
            verbose=False,
        )
        model.fit(table(18), table(6), callbacks=callbacks)

    run = train(fit)
    for rows in (1, 9):
        assert_serves(run, {"continuous": torch.randn(rows, 3), "categorical": torch.randint(4, (rows, 1))})
