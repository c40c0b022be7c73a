import pytest
import torch

import fkverify


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick():
    def compare(*args, **options):
        return fkverify.compare(*args, profile="quick", **options)

    return compare
