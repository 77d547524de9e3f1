import pytest

from engine.config import SelfPlay
from engine.messages import Completion
from engine.model.tokenizer import Tokenizer
from engine.selfplay.episode import Game
from engine.selfplay.judge import Judge
from engine.selfplay.prompter import Prompter
from engine.support.activity import Activity
from sandbox import Settings, open_sandbox


@pytest.fixture
async def script(tiny):
    """Makes a game whose model gives these lists of replies in turn, and a list of the prompts it saw."""
    tokenizer = Tokenizer(tiny)

    def make(*turns, **settings):
        prompts = []

        async def sample(request):
            prompts.append(tokenizer.decode(request.prompt))
            replies = [await tokenizer.encode(text) for text in turns[len(prompts) - 1]]
            assert len(replies) == request.n
            return [Completion(ids, [0.0] * len(ids), [0] * len(ids), False) for ids in replies]

        play = SelfPlay(**settings)
        return Game(play, Judge(box), Prompter(play, tokenizer, ["math"]), sample, Activity()), prompts

    async with open_sandbox(Settings(workers=1)) as box:
        yield make
