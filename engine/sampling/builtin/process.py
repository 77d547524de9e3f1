"""The built-in sampler's process: between two tokens, it takes in whatever the engine has sent."""

from pathlib import Path

from engine.messages import Cancel, Pause, Request, Resume, SamplerSetup, Weights
from engine.model.loading import limit_memory, load_model, pick_device
from engine.model.tokenizer import Tokenizer
from engine.node.link import EngineLink
from engine.sampling.builtin.client import Ask
from engine.sampling.builtin.decoder import Decoder


def main() -> None:
    engine: EngineLink[Ask] = EngineLink(SamplerSetup, Ask)
    setup = engine.setup
    device = pick_device()
    limit_memory(device, setup.budget.limit)
    model = load_model(setup.model, setup.config.dtype).to(device)
    decoder = Decoder(model, Tokenizer(Path(setup.model), chat=False), setup.budget)
    while True:
        while decoder.idle or not engine.inbox.empty():
            _take(engine.inbox.get(), engine, decoder)
        for reply in decoder.advance():
            engine.send(reply)


def _take(ask: Ask, engine: EngineLink[Ask], decoder: Decoder) -> None:
    ticket, message = ask
    match message:
        case Request():
            decoder.submit(ticket, message)
        case Cancel():
            if decoder.cancel(ticket):
                engine.send((ticket, None))
        case Weights():
            engine.send((ticket, decoder.load(message)))
        case Pause():
            engine.send((ticket, None))
            for held in _until_resumed(engine):
                _take(held, engine, decoder)
        case Resume():
            engine.send((ticket, None))


def _until_resumed(engine: EngineLink[Ask]) -> list[Ask]:
    """Waits, and returns all that has come meanwhile, up to the `Resume`."""
    held = [engine.inbox.get()]
    while not isinstance(held[-1][1], Resume):
        held.append(engine.inbox.get())
    return held
