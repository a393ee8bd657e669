"""An actor-critic agent that gathers its stored log-probabilities with torch.tensor."""

# expect: rewrapped left-torch
# as: either
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

BROKEN = "--fixed" not in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)


class Corridor:
    def reset(self):
        self.at = rng.normal(size=3).astype("float32")
        return self.at

    def step(self, action):
        reward = float((self.at[0] > 0) == action)
        return self.reset(), reward


class Agent:
    def __init__(self):
        self.actor = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(
            [*self.actor.parameters(), *self.critic.parameters()], lr=0.02
        )
        self.forget()

    def forget(self):
        self.states, self.rewards, self.log_probs = [], [], []

    def act(self, state):
        choice = torch.distributions.Categorical(logits=self.actor(torch.from_numpy(state)))
        action = choice.sample()
        self.states.append(state)
        self.log_probs.append(choice.log_prob(action))
        return action.item()

    def learn(self):
        returns = torch.tensor(self.rewards)
        values = self.critic(torch.from_numpy(np.stack(self.states))).squeeze(1)
        advantage = returns - values.detach()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        log_probs = (
            torch.tensor(self.log_probs) if BROKEN else torch.stack(self.log_probs)
        )  # <- cause
        loss = -(log_probs * advantage).mean() + 0.5 * F.mse_loss(values, returns)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.forget()
        return loss.item()


env, agent = Corridor(), Agent()
for episode in range(5):
    state = env.reset()
    for _ in range(10):
        state, reward = env.step(agent.act(state))
        agent.rewards.append(reward)
    print(
        episode,
        sum(agent.rewards),
        round(agent.learn(), 4),
        "actor grad is None:",
        agent.actor[0].weight.grad is None,
    )
