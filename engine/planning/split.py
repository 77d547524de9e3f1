from engine.config import Config


def default_ranks(config: Config, shape: object, gpus: object) -> int:
    return 1
