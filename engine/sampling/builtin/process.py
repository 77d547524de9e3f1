"""The built-in sampler's process: between two tokens, it takes in whatever the engine has sent."""

from pathlib import Path

from engine.messages import SamplerSetup, Weights
from engine.model.loading import load_model, pick_device
from engine.model.tokenizer import Tokenizer
from engine.node.link import EngineLink
from engine.sampling.builtin.client import Ask
from engine.sampling.builtin.decoder import Decoder


def main() -> None:
    engine: EngineLink[Ask] = EngineLink(SamplerSetup, Ask)
    setup = engine.setup
    device = pick_device()
    model = load_model(setup.model, setup.config.dtype, setup.config.selfplay.longest).to(device)
    decoder = Decoder(model, Tokenizer(Path(setup.model), chat=False), setup.config.sampler)
    while True:
        while decoder.idle or not engine.inbox.empty():
            ticket, message = engine.inbox.get()
            if isinstance(message, Weights):
                engine.send((ticket, decoder.load(message)))
            else:
                decoder.submit(ticket, message)
        for reply in decoder.advance():
            engine.send(reply)
