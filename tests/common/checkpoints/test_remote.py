"""How much is fetched from an S3 mock."""

import pytest
import torch

from lightning_forge.common.checkpoints import open_weights
from tests.common.checkpoints.test_opening import WRITERS

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

SHAPE = (16, 1 << 14)
PARTS = {"rows": (slice(4, 8),), "columns": (slice(0, 16), slice(1 << 12, 1 << 13)), "all": ()}


def with_optimizer(path, tensors):
    moments = {key: [torch.zeros_like(value), torch.zeros_like(value)] for key, value in tensors.items()}
    torch.save({"state_dict": tensors, "optimizer_states": [moments]}, path)


@pytest.mark.parametrize(
    ("write", "part"),
    [
        (with_optimizer, "rows"),
        (with_optimizer, "columns"),
        (WRITERS["safetensors"], "rows"),
        (WRITERS["shards"], "rows"),
        (WRITERS["distributed"], "all"),  # its chunks are read whole
    ],
)
def test_little_more_is_fetched_than_a_rank_needs(write, part, s3, tmp_path):
    tensors = {f"{name}.weight": torch.randn(SHAPE) for name in "cab"}
    write(tmp_path / "weights", tensors)
    s3.other_client.put(str(tmp_path / "weights"), f"{s3.url}/weights", recursive=True)
    s3.server.bytes_sent, index = 0, PARTS[part]
    with open_weights(f"{s3.url}/weights") as source:
        for key, tensor in tensors.items():
            assert torch.equal(source.read(key, index), tensor[index])
    needed = sum(tensor[index].nbytes for tensor in tensors.values())
    assert needed <= s3.server.bytes_sent <= 1.2 * needed


def test_a_file_that_another_client_has_just_written_is_found(s3):
    for name in ("first.pt", "run[1].pt"):
        torch.save({name: torch.ones(2)}, "local.pt")
        s3.other_client.put_file("local.pt", f"{s3.url}/run/{name}")
        with open_weights(f"{s3.url}/run" if name == "first.pt" else f"{s3.url}/run/{name}") as source:
            assert source.read(name).tolist() == [1, 1]
