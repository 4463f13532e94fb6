import pytest
import torch

from tests.strategies.cluster import Cluster

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def running(size, accelerator, tmp_path_factory):
    if accelerator == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} CUDA devices")
    cluster = Cluster(size, accelerator, tmp_path_factory.mktemp("ranks"))
    yield cluster
    cluster.stop()


@pytest.fixture(scope="session", params=ACCELERATORS)
def ranks_accelerator(request):
    return request.param


@pytest.fixture(scope="session")
def two_ranks(ranks_accelerator, tmp_path_factory):
    yield from running(2, ranks_accelerator, tmp_path_factory)


@pytest.fixture(scope="session")
def four_ranks(ranks_accelerator, tmp_path_factory):
    yield from running(4, ranks_accelerator, tmp_path_factory)
