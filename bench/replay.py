"""A stand-in for SGLang that replays made-up responses: `python -m bench.replay MODEL MEAN_TOKENS`.

It prints its port. A reply is held until 2,048 requests are open, or the client has gone quiet.
"""

import asyncio
import json
import math
import re
import sys
from collections import deque
from functools import cache
from itertools import count
from pathlib import Path
from random import Random

import tokenizers

OPEN_REQUESTS = 2048
_QUIET_SECONDS = 0.02
_THOUGHT = "Let me trace the loop again, and keep the running total after each item of the list. "
_PROGRAM = """\
def f(items):
    total = {}
    for index, item in enumerate(sorted(items)):
        if item % 2:
            total += index * item
    return [total, len(items)]"""


class Replay:
    def __init__(self, model: Path, mean: int) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        self._mean = mean
        self._rng = Random(0)
        self._numbers = count()
        self._thought = [f"[-0.6931471824645996,{token},null]" for token in self._ids(_THOUGHT)]
        self._thinking = cache(lambda times: ",".join(self._thought * times))
        self._held: deque[tuple[asyncio.StreamWriter, bytes]] = deque()
        self._version = "0"
        self._arrivals = 0

    async def serve(self) -> None:
        server = await asyncio.start_server(self._talk, "127.0.0.1", 0, backlog=65535)
        print(server.sockets[0].getsockname()[1], flush=True)
        while True:
            arrivals = self._arrivals
            await asyncio.sleep(_QUIET_SECONDS)
            self._release(len(self._held) - 64 * (arrivals == self._arrivals))

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"POST /generate") and b'"return_logprob":true' in body:
                    self._arrivals += 1
                    self._held.append((writer, body))
                    self._release(OPEN_REQUESTS)
                    continue
                if b"weight_version" in body:
                    self._version = json.loads(body)["weight_version"]
                _send(writer, '{"ranks":[],"meta_info":{"finish_reason":{"type":"length"}}}')
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    def _release(self, down_to: int) -> None:
        while len(self._held) > max(0, down_to):
            writer, body = self._held.popleft()
            opening = self._tokenizer.decode([int(n) for n in re.findall(rb"\d+", body[:100])[:8]])
            ending = self._ids(f"</think><answer>{self._answer(opening)}</answer>")
            length = min(self._rng.lognormvariate(math.log(self._mean) - 0.48, 1), 8 * self._mean)
            times = max(1, round((length - len(ending)) / len(self._thought)))
            entries = ",".join([self._thinking(times), *(f"[-0.5,{token},null]" for token in ending)])
            span = (
                f'{{"version":"{self._version}","start":0,"end":{times * len(self._thought) + len(ending)}}}'
            )
            meta = f'"output_token_logprobs":[{entries}],"weight_versions":[{span}]'
            _send(writer, f'{{"meta_info":{{"finish_reason":{{"type":"stop"}},{meta}}}}}')

    def _answer(self, opening: str) -> str:
        """Every proposal is valid and new. A task's probes give a few different answers, mostly wrong."""
        guess = self._rng.randrange(4)
        if "Invent" in opening:
            return f"```python\n{_PROGRAM.format(next(self._numbers))}\n```\n```input\n[3, 1, 2]\n```"
        if "Turn" in opening:
            inputs = "".join(f"```input\n[{next(self._numbers)}, 5]\n```\n" for _ in range(10))
            return f"{inputs}```message\nOdd items count.\n```"
        return f"```python\n{_PROGRAM.format(guess)}\n```" if "hidden" in opening else f"[{guess}, 3]"

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)


def _send(writer: asyncio.StreamWriter, body: str) -> None:
    writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())


if __name__ == "__main__":
    asyncio.run(Replay(Path(sys.argv[1]), int(sys.argv[2])).serve())
