"""Which parameters of pretrained BERT does a loss on last_hidden_state leave untrained?

Needs transformers, and downloads google-bert/bert-base-uncased (440 MB) on its first run.
"""

from transformers import AutoModel, AutoTokenizer

import gradwalk

NAME = "google-bert/bert-base-uncased"

model = AutoModel.from_pretrained(NAME)
batch = AutoTokenizer.from_pretrained(NAME)("Does the gradient arrive?", return_tensors="pt")
loss = model(**batch).last_hidden_state.pow(2).mean()

unreachable = [name for name, hit in gradwalk.reachable(loss, model).items() if not hit]
print(*unreachable, sep="\n")

loss.backward()
without_grad = [name for name, parameter in model.named_parameters() if parameter.grad is None]
assert unreachable == without_grad, "the engine disagrees"
