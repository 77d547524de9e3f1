"""The paper's schedule, from azr's own parts: nine blocking generation calls, then one update."""

from functools import partial
from random import Random

import trio

from engine.schedule import Schedule
from engine.selfplay.batches import Round
from engine.selfplay.buffer import Pools, rng_for
from engine.selfplay.episode import Episode, Proposal
from engine.selfplay.task import Kind
from engine.support.concurrency import each


class Synchronous(Schedule):
    """It is spared the official code's serial grading, its weight transfer with each call, and its extra
    pass for logprobs.
    """

    async def _admit(self, nursery: trio.Nursery) -> None:
        for step in range(self.first, self.config.steps):
            await self._served.reach(step)
            pools = self.buffers.take_pools(step)
            state = self._open[step]
            for kind in self.kinds.values():
                state.rounds[kind.name] = await self._three_calls(kind, pools, step)
            for played in state.rounds.values():
                state.batches += filter(None, (played.solver, played.proposer))
            state.filled.rise(len(state.batches))
            state.closed.rise(len(state.rounds))

    async def _three_calls(self, kind: Kind, pools: Pools, step: int) -> Round:
        play = self.config.selfplay
        game = self.game

        async def probe(pair: tuple[Proposal, Random]) -> Episode:
            proposal, rng = pair
            probes = await game.solve(kind, proposal.task, play.probes, step, rng) if proposal.task else []
            return Episode(proposal, proposal.task or rng.choice(pools[kind.name]), probes)

        async def solve(pair: tuple[Episode, Random]) -> Episode:
            episode, rng = pair
            solutions = await game.solve(kind, episode.attempted, play.solver_samples, step, rng)
            return Episode(episode.proposal, episode.attempted, solutions)

        rngs = [rng_for(self.config.seed, step, kind.name, index) for index in range(play.batch_size)]
        proposals = await each(partial(game.propose, kind, pools, step), rngs)
        probed = await each(probe, zip(proposals, rngs, strict=True))
        solved = await each(solve, zip(probed, rngs, strict=True))
        new = self.buffers.commit(step, kind.name, [episode.task for episode in probed])
        proposer = self._scorer.proposer(kind, probed, new, pools[kind.name])
        return Round(solved, new, proposer, self._scorer.solver(kind, solved), self.buffers.size(kind.name))
