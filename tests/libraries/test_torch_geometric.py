"""The library supplies the networks and the data module. The LightningModule around them is the user's."""

import lightning.pytorch as pl
import torch
from torch_geometric.data import Batch
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GAT, GIN, TopKPooling, global_max_pool, global_mean_pool

from tests.libraries.checks import MARKS, TRAINER, assert_refused, assert_serves, stock_exporter_serves, train

pytestmark = MARKS


class GraphClassifier(pl.LightningModule):
    def training_step(self, data):
        loss = torch.nn.functional.cross_entropy(self(*self.arguments(data)), data.y)
        self.log("loss", loss, batch_size=data.num_graphs)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class MeanPooledGIN(GraphClassifier):
    """Takes the library's batch object."""

    def __init__(self):
        super().__init__()
        self.gnn = GIN(4, 8, num_layers=2, out_channels=3)

    def arguments(self, data):
        return (data,)

    def forward(self, data):
        return global_mean_pool(self.gnn(data.x, data.edge_index), data.batch)


class TopKPooledGAT(GraphClassifier):
    """Takes tensors."""

    def __init__(self):
        super().__init__()
        self.gnn = GAT(4, 8, num_layers=1, heads=2)
        self.pool = TopKPooling(8)
        self.head = torch.nn.Linear(8, 3)

    def arguments(self, data):
        return data.x, data.edge_index, data.batch

    def forward(self, x, edge_index, batch):
        x, _, _, batch, _, _ = self.pool(self.gnn(x, edge_index), edge_index, batch=batch)
        return self.head(global_max_pool(x, batch))


def graphs(count, nodes):
    return FakeDataset(count, avg_num_nodes=nodes, avg_degree=3, num_channels=4, num_classes=3, task="graph")


def fresh_arguments(module, count, nodes):
    return module.arguments(Batch.from_data_list(list(graphs(count, nodes))))


def fit_classifier(module, callbacks):
    trainer = pl.Trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **TRAINER)
    trainer.fit(module, LightningDataset(graphs(12, nodes=10), batch_size=4))


def test_gin_with_mean_pooling():
    run = train(lambda callbacks: fit_classifier(MeanPooledGIN(), callbacks))
    assert_serves(run, *fresh_arguments(run.module, count=1, nodes=7))
    assert_serves(run, *fresh_arguments(run.module, count=9, nodes=25))


def test_gat_with_top_k_pooling_is_refused_as_by_the_stock_exporters():
    run = train(lambda callbacks: fit_classifier(TopKPooledGAT(), callbacks))
    assert_refused(run, "depends on a tensor's values")
    example, fresh = fresh_arguments(run.module, count=4, nodes=10), fresh_arguments(run.module, count=9, nodes=25)
    assert not stock_exporter_serves(run.module, example, fresh, dynamo=True)
    assert not stock_exporter_serves(run.module, example, fresh, dynamo=False)
