"""Rounds of Bayesian optimisation: SciPy fits a Gaussian process, and then an acquisition."""

import time

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood

torch.manual_seed(0)
points, bounds = torch.rand(12, 3).double(), torch.tensor([[0.0] * 3, [1.0] * 3]).double()
start = time.process_time()
for _ in range(2):
    scores = -(points - 0.4).square().sum(1, keepdim=True)
    model = SingleTaskGP(points, scores)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    acquisition = qLogExpectedImprovement(model, scores.max())
    best, _ = optimize_acqf(acquisition, bounds, q=2, num_restarts=4, raw_samples=64)
    points = torch.cat([points, best])
print(time.process_time() - start)
