"""Compare reachable() with the engine over torch's own operator suite: `make operators`.

Every output of every sample is asked about every input, at first and at second order. The exit code
is 1 if there is a disagreement that docs/limits.md does not list.
"""

import collections
import itertools
import sys
import warnings

import torch
from torch.testing._internal import common_methods_invocations as suite
from torch.utils._pytree import tree_leaves

import gradwalk

#: At first order on non-empty inputs, the engine gives None by the value of some argument.
BY_VALUE = {
    "_foreach_norm",  # with ord=0
    "native_group_norm",  # from torch 2.14: its statistics reach no weight with create_graph=True
}


def operators():
    foreach = [
        op
        for name, ops in vars(suite).items()
        if name.startswith("foreach_") and name.endswith("_db")
        for op in ops
    ]
    return [op for op in (*suite.op_db, *foreach) if op.supports_autograd and op.op is not None]


def trainable(tree):
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]


def compare(output, inputs, order, counts):
    """Counts the answers, and returns the gradients if they can be differentiated again."""
    try:
        seed = torch.ones_like(output).requires_grad_()
        grads = torch.autograd.grad(
            output, inputs, seed, retain_graph=True, create_graph=order == 1, allow_unused=True
        )
    except Exception:
        return [], []
    is_empty = any(not t.is_nested and t.numel() == 0 for t in (output, *inputs))
    for answer, grad in zip(gradwalk.reachable(output, inputs), grads):
        outcome = "right" if answer == (grad is not None) else f"wrong {answer}"
        counts[order, outcome + " (empty)" * (is_empty and outcome == "wrong True")] += 1
    return trainable(grads), [*inputs, seed]


def examine(op, most_samples=None):
    """How many answers were right and wrong, by (order, outcome)."""
    counts = collections.Counter()
    dtypes = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float64, torch.float32, torch.complex128) if d in dtypes), None)
    if dtype is None:
        return counts
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in itertools.islice(
            op.sample_inputs("cpu", dtype, requires_grad=True), most_samples
        ):
            inputs = trainable((sample.input, sample.args, sample.kwargs))
            try:
                outputs = trainable(op(sample.input, *sample.args, **sample.kwargs))
            except Exception:
                continue
            for output in outputs if inputs else ():
                grads, sources = compare(output, inputs, 1, counts)
                for grad in grads:
                    compare(grad, sources, 2, counts)
    return counts


def is_acceptable(op, counts):
    never = counts[1, "wrong False"] + counts[2, "wrong False"]
    return not never and (not counts[1, "wrong True"] or op.name in BY_VALUE)


def main():
    totals, names, failed = collections.Counter(), collections.defaultdict(dict), []
    for op in operators():
        counts = examine(op)
        totals += counts
        totals[0, "operators"] += bool(counts)
        for key in counts:
            names[key][op.name] = None
        if not is_acceptable(op, counts):
            failed.append(op.name)
    print(f"torch {torch.__version__}: {totals.pop((0, 'operators'))} operators")
    for (order, outcome), count in sorted(totals.items()):
        listed = "" if outcome == "right" else f": {', '.join(names[order, outcome])}"
        print(f"order {order}, {outcome}: {count:,}{listed}")
    return f"Not as documented: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
