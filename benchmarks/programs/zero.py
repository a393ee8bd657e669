"""A small GPT-2 under DeepSpeed's ZeRO-1, on one rank."""

import os
import tempfile
import time

import deepspeed
import torch
from transformers import GPT2Config, GPT2LMHeadModel

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo; nothing to compile
with tempfile.TemporaryDirectory() as folder:
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=1000))
    zero = {"stage": 1, "reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    start = time.process_time()
    for _ in range(40):
        ids = torch.randint(1000, (4, 64))
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
    print(time.process_time() - start)
    torch.distributed.destroy_process_group()
