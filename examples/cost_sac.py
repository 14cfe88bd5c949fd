"""SAC that keeps a robot's mean speed under a limit, by a penalty that grows while it is above."""

import torch

import tianshou_like as tl


class CostSAC(tl.SACPolicy):
    limit: float = tl.setting(0.5, "The highest mean speed.")
    weight_lr: float = tl.setting(1e-3, "How fast the penalty's weight follows the excess.", at_least=0)

    info_keys = {"x_velocity": tl.Column(summed=True)}  # noqa: RUF012

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.register_buffer("weight", torch.zeros(()))  # so that it is saved and resumed

    def update(self, batch):
        cost = batch.info["x_velocity"]
        excess = float(cost.mean()) / self.n_step - self.limit
        weight = max(0.0, float(self.weight) + self.weight_lr * excess)
        self.weight.fill_(weight)
        batch.rew = batch.rew - weight * cost
        return super().update(batch)


if __name__ == "__main__":
    # No hopper keeps this limit, so the weight grows from the first update on.
    small = {"hidden_sizes": (32, 32), "start_steps": 500, "eval_episodes": 1}
    result = tl.train(CostSAC, "Hopper-v4", total_steps=700, limit=-10, **small)
    print(f"weight {result.policy.weight:.2f}, backend {result.policy.backend}")
