"""stable-baselines3's SAC, with its defaults: three optimizers, and a target network."""

import time

import torch._dynamo  # noqa: F401 - else the first optimizer imports it, on the clock
from stable_baselines3 import SAC

agent = SAC("MlpPolicy", "Pendulum-v1", seed=0)
start = time.process_time()
agent.learn(400)
print(time.process_time() - start)
