"""The callbacks, in the real trainers."""

import concurrent.futures
import csv
import json
import math

import pytest
import torch
from torch import nn

from gradwalk import callbacks
from tests.support import LOOPBACK, ROOT, python, run_code

pytestmark = pytest.mark.filterwarnings("ignore")


def test_importing_gradwalk_imports_neither_library():
    code = "import sys, gradwalk.callbacks; print({'lightning', 'transformers'} & set(sys.modules))"
    assert run_code(code, fresh=True).stdout == "set()\n"


# transformers


def gpt2_trainer(folder, *own, cut_from=math.inf, **settings):
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2)
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (64, 6))]
    defaults = {
        "max_steps": 12,
        "logging_steps": 4,
        "save_strategy": "no",
        "report_to": [],
        "per_device_train_batch_size": 2,
    }
    arguments = transformers.TrainingArguments(
        folder,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **defaults | settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=list(own))

    def cut(module, args, h):
        return h.detach() if trainer.state.global_step + 1 >= cut_from else h

    model.transformer.h[0].mlp.register_forward_hook(cut)
    return trainer


def test_the_trainers_own_logger_gets_the_norms_at_its_pace(tmp_path, capsys):
    pytest.importorskip("transformers")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    callback = callbacks.TrainerCallback()
    trainer = gpt2_trainer(tmp_path, callback, report_to=["tensorboard"])
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [each["gradient_norm"] for each in logged] == pytest.approx(
        [each["grad_norm"] for each in logged], rel=1e-4
    )
    [file] = tmp_path.rglob("events.*")
    scalars = (
        events.EventAccumulator(str(file))
        .Reload()
        .Scalars("train/gradient_norm/transformer.h.1.ln_1")
    )
    assert [event.step for event in scalars] == [4, 8, 12]
    printed = capsys.readouterr()
    assert (
        callback.report.ok
        and "gradient_norm" not in printed.out
        and "get a gradient and move" in printed.err
    )


def test_a_resumed_trainer_counts_on(tmp_path):
    pytest.importorskip("transformers")
    gpt2_trainer(tmp_path, max_steps=6, save_strategy="steps", save_steps=6).train()
    steps = []
    callback = callbacks.TrainerCallback(on_step=lambda step, values: steps.append(step))
    gpt2_trainer(tmp_path, callback, cut_from=13, max_steps=24).train(resume_from_checkpoint=True)
    assert [(group.cause, group.step) for group in callback.report.groups] == [("detached", 13)]
    assert steps == callback.report.history.steps == list(range(7, 25))


def test_a_trainer_that_dies_is_not_ok(tmp_path):
    def fail(step, values):
        if step == 6:
            raise InterruptedError

    pytest.importorskip("transformers")
    callback = callbacks.TrainerCallback(on_step=fail)
    with pytest.raises(InterruptedError):
        gpt2_trainer(tmp_path, callback).train()
    assert not callback.report.complete


def test_bad_options_are_refused_at_once():
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="steps is 0"):
        callbacks.TrainerCallback(steps=0)


# Lightning


def fit(folder, callback, cut_from=math.inf, shards=False, checkpoint=None, **settings):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def configure_model(self):
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
            for layer in (self.body, self.head) if shards else ():
                torch.distributed.fsdp.fully_shard(layer, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            h = self.body(batch)
            return self.head(h.detach() if self.global_step + 1 >= cut_from else h).square().mean()

        def on_before_optimizer_step(self, optimizer):
            if not shards:
                self.log(
                    "true_norm", nn.utils.get_total_norm([p.grad for p in self.head.parameters()])
                )

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        callbacks=[callback],
        log_every_n_steps=4,
        accumulate_grad_batches=2,
        gradient_clip_val=None if shards else 0.01,
        **{"max_steps": 12} | quiet | settings,
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(96, 4), 4), ckpt_path=checkpoint)
    return trainer


def test_lightnings_logger_gets_the_norms_of_a_model_that_is_built_late(tmp_path):
    pytest.importorskip("lightning")
    fit(tmp_path, callback := callbacks.LightningCallback())
    [file] = tmp_path.rglob("metrics.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    ours, true = (
        {row["step"]: float(row[key]) for row in rows if row[key]}
        for key in ("gradient_norm/head", "true_norm")
    )
    assert callback.report.ok and len(ours) == 3 and ours == pytest.approx(true, rel=1e-4)


def test_a_resumed_fit_counts_on(tmp_path):
    pytest.importorskip("lightning")
    callback = callbacks.LightningCallback()
    fit(tmp_path, callback).save_checkpoint(tmp_path / "last.ckpt")
    assert callback.report.ok
    fit(tmp_path, callback, cut_from=20, max_steps=30, checkpoint=tmp_path / "last.ckpt")
    assert [(group.cause, group.step) for group in callback.report.groups] == [("detached", 20)]


# Two ranks


def on_one_rank(stack, folder):
    """Called in each rank's process. It prints what the callback has found."""
    if stack.startswith("lightning"):
        from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

        callback, shards = callbacks.LightningCallback(), stack.endswith("fsdp2")
        strategy = (
            ModelParallelStrategy(2, 1) if shards else DDPStrategy(find_unused_parameters=True)
        )
        fit(folder, callback, 6, shards, max_steps=16, devices=2, strategy=strategy)
    else:
        settings = {"ddp_backend": "gloo", "ddp_find_unused_parameters": True}
        if stack.endswith("zero"):
            from tests.debug.frameworks.stacks_program import deepspeed_config

            sizes = dict.fromkeys(
                ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
            )
            settings["deepspeed"] = deepspeed_config(2, "float32") | sizes
        callback = callbacks.TrainerCallback()
        gpt2_trainer(folder, callback, cut_from=6, max_steps=16, **settings).train()
    history = callback.report.history
    found = [(group.cause, group.step) for group in callback.report.groups]
    print("\n" + json.dumps([found, history.steps, min(history.gradient_norm) > 0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack", ["lightning ddp", "lightning fsdp2", "transformers ddp", "transformers zero"]
)
def test_two_ranks(stack, tmp_path):
    from tests.hosts.support import free_port

    for library in (stack.split()[0], *["deepspeed"] * stack.endswith("zero")):
        pytest.importorskip(library)
    group = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    code = f"from {__name__} import on_one_rank; on_one_rank({stack!r}, {str(tmp_path)!r})"

    def start(rank):
        own = {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
        return python("-c", code, cwd=ROOT, env=LOOPBACK | group | own, timeout=120)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for done in list(pool.map(start, "01")):
            found = json.loads(done.stdout.splitlines()[-1])
            assert found == [[["detached", 6]], list(range(1, 17)), True], done.stderr
