"""A small MLP under Adam. It prints the mean time of the last three quarters of its steps."""

import statistics
import sys
import time

import torch
from torch import nn

torch.manual_seed(0)
torch.set_anomaly_enabled("anomaly" in sys.argv)
model = nn.Sequential(
    nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
)
optimizer = torch.optim.Adam(model.parameters())
x, labels = torch.randn(64, 64), torch.randint(10, (64,))
times = []
for _ in range(400):
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()
    times.append(time.perf_counter() - start)
    if sum(times) > 15:
        break
print("seconds a step:", statistics.mean(times[len(times) // 4 :]))
