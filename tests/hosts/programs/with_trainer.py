import sys

import torch
import transformers


class Quiet(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        print(loss.item().hex())
        return loss

    def log(self, *args, **kwargs):
        pass


transformers.logging.set_verbosity_error()
transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2)
model = transformers.GPT2LMHeadModel(config)
if "--cut" in sys.argv:
    model.transformer.h[0].mlp.register_forward_hook(lambda module, args, h: h.detach())
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 6))]
settings = transformers.TrainingArguments(
    max_steps=5,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
Quiet(model, settings, train_dataset=data).train()
