"""Shared by the tests and by the examples in docstrings."""

import pytest
import torch

import gradwalk


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(torch=torch, gradwalk=gradwalk)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
