"""Learn tic-tac-toe against earlier copies of the learner. It needs the extras `pettingzoo` and `video`."""

import tianshou_like as tl

GAME = "pettingzoo.classic.tictactoe.tictactoe:env"

if __name__ == "__main__":
    settings = {"lr": 3e-3, "batch_size": 256, "repeat": 4, "step_per_collect": 512, "entropy_weight": 0.05}
    result = tl.train("ppo", GAME, opponents="past", past_every=1000, total_steps=6000, **settings)
    returns = tl.evaluate(result.policy, GAME, 100, opponents={"player_2": "random"}).returns
    print(f"moving first against a random player, it won {(returns > 0).sum()} of 100 games")
