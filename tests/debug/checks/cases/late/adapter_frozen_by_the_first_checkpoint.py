"""Freeze the adapter as a side effect of the first checkpoint, so that Trainer goes on with nothing to train."""

# expect: frozen
# as: either
import sys
import tempfile

import peft
import torch
import transformers

BROKEN = "--fixed" not in sys.argv
transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
base = transformers.LlamaForCausalLM(config)
base.enable_input_require_grads()
model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
adapter = [p for p in model.parameters() if p.requires_grad]
snapshots = []


class Export(transformers.TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        snapshots.append(torch.cat([p.detach().flatten() for p in adapter]))
        model.base_model.set_adapter("default", inference_mode=True)  # <- cause
        if not BROKEN:
            model.base_model.set_adapter("default")


data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=60,
        save_steps=20,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Export()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
print(
    f"the adapter moved after the first checkpoint: {not torch.equal(snapshots[0], snapshots[-1])}"
)
