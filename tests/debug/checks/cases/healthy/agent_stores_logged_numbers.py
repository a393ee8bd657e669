"""An agent with two optimizers stores logged numbers on itself."""

# options: --steps all
import torch
from torch import nn


class Hook:
    def attach(self, agent, scope):
        self.agent, self.scope = agent, scope
        self.stats, self.owner = agent.stats, agent
        return self


class Agent:
    def __init__(self):
        self.actor, self.critic = nn.Linear(3, 1), nn.Linear(4, 1)
        self.actor_opt = torch.optim.SGD(self.actor.parameters(), lr=0.01)
        self.critic_opt = torch.optim.SGD(self.critic.parameters(), lr=0.01)
        self.stats = {}

    def note(self, name, value):
        self.stats[name] = value
        self.clock = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.saver = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.plotter = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.stopper = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.printer = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.ranker = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.counter = Hook().attach(self, {"name": name, "value": value, "agent": self})
        self.timer = Hook().attach(self, {"name": name, "value": value, "agent": self})

    def act(self, state):
        with torch.no_grad():
            self.action = self.actor(state).numpy()
        self.note("action", self.action)
        return torch.as_tensor(self.action)

    def fit_critic(self, state, action):
        loss = (self.critic(torch.cat([state, action], 1)) - state[:, :1]).square().mean()
        self.critic_opt.zero_grad()
        loss.backward()
        self.critic_opt.step()
        self.critic_loss = loss.item()
        self.note("critic", self.critic_loss)

    def fit_actor(self, state):
        loss = -self.critic(torch.cat([state, self.actor(state)], 1)).mean()
        self.actor_opt.zero_grad()
        loss.backward()
        self.actor_opt.step()
        self.actor_loss = loss.item()
        self.note("actor", self.actor_loss)

    def collect(self):
        self.state = torch.randn(8, 3)
        self.taken = self.act(self.state)
        self.note("mean", self.taken.mean().item())

    def update(self):
        self.fit_critic(self.state, self.taken)
        self.fit_actor(self.state)

    def learn(self, steps):
        for step in range(steps):
            self.collect()
            self.update()
            print(step, self.critic_loss, self.actor_loss)


torch.manual_seed(0)
Agent().learn(30)
