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
from typing import NamedTuple

import tokenizers

_OPEN_REQUESTS = 2048
_OPENING_BYTES = 600  # of a request: enough for its frame, and the first words of its question
_QUIET_SECONDS = 0.02
_RELEASED_WHEN_QUIET = 64
_THOUGHT = "Let me trace the loop again, and keep the running total after each item of the list. "
_PROGRAM = """\
def f(items):
    total = {}
    for index, item in enumerate(sorted(items)):
        if item % 2:
            total += index * item
    return [total, len(items)]"""
# It has what the engine reads from the reply to any call but a request for a sample.
_ACKNOWLEDGEMENT = '{"ranks":[],"meta_info":{"finish_reason":{"type":"length"}}}'


class _HeldRequest(NamedTuple):
    writer: asyncio.StreamWriter
    body: bytes


class Replay:
    """The server. It writes its HTTP and JSON by hand, to take little CPU time from the engine."""

    def __init__(self, model: Path, mean_tokens: int) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        self._mean_tokens = mean_tokens
        self._rng = Random(0)
        self._fresh_numbers = count()
        self._thought = [f"[-0.6931471824645996,{token},null]" for token in self._encode(_THOUGHT)]
        self._repeat_thought = cache(lambda times: ",".join(self._thought * times))
        self._held: deque[_HeldRequest] = deque()
        self._version = "0"
        self._arrivals = 0

    async def serve(self) -> None:
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0, backlog=65535)
        _, port = server.sockets[0].getsockname()
        print(port, flush=True)
        while True:
            arrivals = self._arrivals
            await asyncio.sleep(_QUIET_SECONDS)
            if self._arrivals == arrivals:
                self._release(keep=max(0, len(self._held) - _RELEASED_WHEN_QUIET))

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"POST /generate") and b'"return_logprob":true' in body:
                    self._arrivals += 1
                    self._held.append(_HeldRequest(writer, body))
                    self._release(keep=_OPEN_REQUESTS)
                    continue
                if b"weight_version" in body:
                    self._version = json.loads(body)["weight_version"]
                _send(writer, _ACKNOWLEDGEMENT)
        except asyncio.IncompleteReadError, ConnectionError:
            writer.close()

    def _release(self, *, keep: int) -> None:
        """Answers the oldest requests, until only `keep` are held."""
        while len(self._held) > keep:
            request = self._held.popleft()
            _send(request.writer, self._reply(request.body))

    def _reply(self, body: bytes) -> str:
        """The JSON of a sample: the thought, repeated to a log-normal length, and then an answer."""
        first_ids = [int(digits) for digits in re.findall(rb"\d+", body[:_OPENING_BYTES])[:-1]]
        frame_and_question = self._tokenizer.decode(first_ids)
        answer = self._answer(opening=frame_and_question.rpartition("User:")[2][:40])
        ending = self._encode(f"</think><answer>{answer}</answer>")

        drawn = self._rng.lognormvariate(mu=math.log(self._mean_tokens) - 0.48, sigma=1)
        wanted = min(drawn, 8 * self._mean_tokens)
        times = max(1, round((wanted - len(ending)) / len(self._thought)))
        length = times * len(self._thought) + len(ending)

        entries = ",".join([self._repeat_thought(times), *(f"[-0.5,{token},null]" for token in ending)])
        span = f'{{"version":"{self._version}","start":0,"end":{length}}}'
        meta = f'"output_token_logprobs":[{entries}],"weight_versions":[{span}]'
        return f'{{"meta_info":{{"finish_reason":{{"type":"stop"}},{meta}}}}}'

    def _answer(self, opening: str) -> str:
        """An answer to the prompt that has this opening.

        Every proposal is valid and new. A task's probes give a few different answers, mostly wrong.
        """
        guess = self._rng.randrange(4)
        if "Invent" in opening:
            return f"```python\n{_PROGRAM.format(next(self._fresh_numbers))}\n```\n```input\n[3, 1, 2]\n```"
        if "Turn" in opening:
            inputs = "".join(f"```input\n[{next(self._fresh_numbers)}, 5]\n```\n" for _ in range(10))
            return f"{inputs}```message\nOdd items count.\n```"
        if "hidden" in opening:
            return f"```python\n{_PROGRAM.format(guess)}\n```"
        return f"[{guess}, 3]"

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)


def _send(writer: asyncio.StreamWriter, body: str) -> None:
    writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())


if __name__ == "__main__":
    replay = Replay(model=Path(sys.argv[1]), mean_tokens=int(sys.argv[2]))
    asyncio.run(replay.serve())
