"""The collector that does not wait for slow envs."""

from tianshou_like.collect.collector import Collector

__all__ = ["AsyncCollector"]


class AsyncCollector(Collector):
    """Acts for whichever envs are ready. Counts stay exact, but which env fills them depends on timing.

    It takes the arguments of `Collector`, and on a pool without workers does just what that does.
    """

    def _collect_steps(self, remaining: int, random: bool) -> None:
        envs = self.envs
        if not envs.workers:
            super()._collect_steps(remaining, random)
            return
        while remaining:
            if not envs.stepped:
                ids = envs.ready()
                # On-policy, no step may be under way when the weights change.
                room = remaining - len(envs.stepping)
                if self.policy.on_policy and room < len(ids):
                    ids = self._next_in_turn(ids, room) if room > 0 else []
                self._stepper.act(ids, self._rng, random)
                self._wait()
            # Results beyond the count stay on the board for the next call.
            remaining -= self._store(envs.stepped[:remaining])

    def _wait(self) -> None:
        self.envs.wait(everything=False)
        if self.envs.started:
            self._note_started()
