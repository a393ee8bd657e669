"""Shared by the tests and by the examples in docstrings."""

import os

import pytest
import torch

import gradwalk
from tests import simulated_device

#: These have no examples, and import libraries that may not be installed.
collect_ignore = ["gradwalk/_hosts/trainers"]


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-device",
        action="store_true",
        help="run the tests marked `simulated`, and only those",
    )


def pytest_configure(config):
    if not torch.cuda.is_available():  # else DeepSpeed prints a warning, with the time
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if config.getoption("--simulated-device") and simulated_device.IS_SUPPORTED:
        simulated_device.register()


def pytest_collection_modifyitems(config, items):
    wanted, others = [], []
    for item in items:
        is_simulated = item.get_closest_marker("simulated") is not None
        (wanted if is_simulated == config.getoption("--simulated-device") else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = wanted


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulated") and not simulated_device.IS_SUPPORTED:
        pytest.skip("this torch cannot define a device in Python")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(torch=torch, gradwalk=gradwalk)
    torch.manual_seed(0)


ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param(simulated_device.NAME, marks=pytest.mark.simulated),
]


@pytest.fixture(params=["cpu", *ACCELERATORS])
def device(request):
    return request.param


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    """A device whose backward pass runs on a thread of the engine's."""
    return request.param
