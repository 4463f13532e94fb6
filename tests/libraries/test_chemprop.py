import lightning.pytorch as pl
import numpy as np
from chemprop import data, models, nn

from tests.libraries.checks import MARKS, TRAINER, assert_serves, train

pytestmark = MARKS

TRAINING = ["CCO", "c1ccccc1", "CC(=O)O", "CCN", "CCCCCC", "C1CCOC1", "CC(C)Cl", "N#CC", "Oc1ccccc1"]
FRESH = ["CC(=O)Oc1ccccc1C(=O)O", "CO", "CCOCC", "c1ccncc1", "C", "CS(C)=O", "NCC(=O)O"]


def loader(smiles, batch_size):
    points = [data.MoleculeDatapoint.from_smi(text, np.random.rand(1)) for text in smiles]
    return data.build_dataloader(data.MoleculeDataset(points), batch_size, shuffle=False, drop_last=False)


def test_mpnn():
    def fit(callbacks):
        predictor = nn.RegressionFFN(input_dim=8, hidden_dim=8)
        model = models.MPNN(nn.BondMessagePassing(d_h=8), nn.MeanAggregation(), predictor, batch_norm=True)
        trainer = pl.Trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **TRAINER)
        trainer.fit(model, loader(TRAINING, 3))

    run = train(fit)
    for rows in (1, 7):
        assert_serves(run, next(iter(loader(FRESH, rows))).bmg)
