"""The paper's schedule, from azr's own parts: nine blocking generation calls, then one update."""

import trio
from msgspec.structs import replace

from engine.schedule import Schedule
from engine.selfplay.batches import Round
from engine.selfplay.buffer import Pools, rng_for
from engine.selfplay.episode import Episode, Proposal
from engine.selfplay.task import Kind
from engine.support.concurrency import each


class Synchronous(Schedule):
    """A schedule in which each generation call waits for the one before, and the learner for them all.

    It is spared the official code's serial grading, its weight transfer with each call, and its extra pass
    for logprobs.
    """

    async def _admit(self, nursery: trio.Nursery) -> None:
        for step in range(self.first, self.config.steps):
            await self._served.reach(step)
            pools = self.buffers.take_pools(step)
            state = self._open[step]
            for kind in self.kinds.values():
                state.rounds[kind.name] = await self._three_calls(kind, pools, step)
            for played in state.rounds.values():
                state.batches.append(played.solver)
                if played.proposer:
                    state.batches.append(played.proposer)
            state.announce()

    async def _three_calls(self, kind: Kind, pools: Pools, step: int) -> Round:
        """Plays one kind's round: all its proposals, then all its probes, then all the solver's samples."""
        play = self.config.selfplay
        game = self.game
        indices = range(play.batch_size)
        rngs = [rng_for(self.config.seed, step, kind.name, index) for index in indices]

        async def propose(index: int) -> Proposal:
            return await game.propose(kind, pools, step, rngs[index])

        async def probe(index: int) -> Episode:
            proposal = proposals[index]
            if proposal.task:
                task = proposal.task
                probes = await game.solve(kind, task, play.probes, step, rngs[index])
            else:
                task = rngs[index].choice(pools[kind.name])
                probes = []
            return Episode(proposal, attempted=task, solutions=probes, judge=game.judge)

        async def solve(index: int) -> Episode:
            episode = probed[index]
            solutions = await game.solve(kind, episode.attempted, play.solver_samples, step, rngs[index])
            return replace(episode, solutions=solutions)

        proposals = await each(propose, indices)
        probed = await each(probe, indices)
        solved = await each(solve, indices)
        new = self.buffers.commit(step, kind.name, [episode.offer() for episode in probed])
        return Round(
            episodes=solved,
            new=new,
            proposer=await self.scorer.proposer(kind, probed, new, pools[kind.name]),
            solver=await self.scorer.solver(kind, solved),
            buffer_size=self.buffers.size(kind.name),
        )
