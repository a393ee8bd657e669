import socket

from gradwalk import Report
from tests.support import LOOPBACK, python

#: Defines train(), whose first layer is cut off unless it is told otherwise.
LOOP = """
import os, sys, torch
from torch import nn

def train(cut=True, wrap=lambda model: model, steps=5):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 1)

        def forward(self, x):
            h = self.body(x)
            return self.head(h.detach() if cut else h)  # <-

    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()

def join_group(rank):
    store = "file://" + os.path.abspath("store")
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)

def ddp(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
"""


def run(*arguments, env=None, **options):
    env = LOOPBACK | {"OMP_NUM_THREADS": "1"} | (env or {})
    return python("-m", "gradwalk", "run", *arguments, check=False, env=env, **options)


def reported(folder, *arguments, **options):
    """The finished process, and the report that it wrote."""
    path = folder / "report.json"
    path.unlink(missing_ok=True)
    result = run("--json", path, *arguments, cwd=folder, **options)
    assert path.exists(), result.stderr
    return result, Report.from_json(path.read_text())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
