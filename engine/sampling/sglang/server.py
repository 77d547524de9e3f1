"""Samples from one SGLang server, and changes its weights under running requests."""

import math
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import msgspec

from engine.errors import AzrError, Died
from engine.messages import CheckText, Completion, Request, Weights
from engine.sampling.sglang.adapters import Adapters, LoadedAdapter
from engine.sampling.sglang.checksums import CheckedPush, Transfer
from engine.sampling.sglang.http import Client, Fault
from engine.sampling.sglang.pauses import Pauses
from engine.support.concurrency import each

_FIRST_IN_LINE = -1  # as a request's step


class _Span(msgspec.Struct):
    version: str
    start: int
    end: int


class _Token(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    id: int


class _Finish(msgspec.Struct):
    type: str
    message: str | None = None


class _Meta(msgspec.Struct):
    finish_reason: _Finish
    input_token_logprobs: list[tuple[float | None, int, Any]] = []
    output_token_logprobs: list[_Token] = []
    weight_versions: list[_Span] = []


class _Generated(msgspec.Struct):
    meta_info: _Meta


class SglangServer:
    """One running server. `transfer` gets a version into it, and by default has it read the file.

    `process_id` is for `Pauses`.
    """

    def __init__(self, client: Client, process_id: int | None = None) -> None:
        self.client = client
        self.url = client.url
        self.transfer: Transfer = self._read_file
        self._adapters = Adapters(client)
        self._pauses = Pauses(client, process_id)
        self._checked = CheckedPush(client)
        self._version = 0

    async def answers(self, route: str) -> bool:
        """Whether a route answers. `model_info` does even while generation is paused; `health` does not."""
        try:
            await self.client.get(route)
        except Fault, Died:
            return False
        return True

    async def recovers(self) -> bool:
        """Whether it generates again. One whose scheduler has hung still answers `model_info`."""
        with suppress(Fault, Died):
            await self.client.post("continue_generation")
        return await self.answers("health")

    async def warm_up(self) -> None:
        """Has it compile the kernels that an evaluation samples with, which can outlast the patience."""
        await self.client.post("continue_generation")  # A run that was killed may have left it paused.
        greedy = Request(prompt=[0], max_tokens=2, temperature=0)
        nucleus = Request(prompt=[0], max_tokens=2, top_p=0.9)
        await each(lambda request: self._generate(request, None, request.max_tokens), [greedy, nucleus])

    def paused(self) -> AbstractAsyncContextManager[None]:
        return self._pauses.hold("in_place")

    async def sample(self, request: Request) -> list[Completion]:
        with self._adapters.use_current() as adapter:
            if request.n > 1:
                # Cache the prompt first, or samples that arrive together would each compute it.
                await self._generate(request, adapter, max_tokens=0)
            return await each(lambda _: self._complete(request, adapter), range(request.n))

    async def load(self, weights: Weights) -> float:
        """Changes the weights, and returns the mismatch on the version's check text."""
        if weights.adapter:
            await self._require_base()
            await self._adapters.load(weights)
        else:
            async with self._pauses.hold("retract"):  # The update also flushes the prefix cache.
                await self._checked.push(weights, self.transfer)
        self._version = weights.version
        return await self._mismatch(weights.check) if weights.check else 0.0

    async def _require_base(self) -> None:
        """Refuses to put adapters over weights that azr has put on the server before."""
        version = msgspec.json.decode(await self.client.get("model_info"))["weight_version"]
        if version.isdecimal():
            raise AzrError(
                f"SGLang at {self.url} holds weights that azr sent it earlier, and adapters need the base "
                "model. Start the server again."
            )

    async def _mismatch(self, check: CheckText) -> float:
        request = Request(prompt=check.tokens, max_tokens=1, step=_FIRST_IN_LINE)
        meta = await self._generate(request, self._adapters.current, max_tokens=1, logprob_start_len=0)
        logprobs = [logprob for logprob, _, _ in meta.input_token_logprobs[1:]]
        # JSON has no NaN, so a logprob that is not finite comes as null.
        return check.mismatch([math.inf if logprob is None else logprob for logprob in logprobs])

    async def _read_file(self, weights: Weights) -> None:
        await self.client.post(
            "update_weights_from_disk",
            model_path=weights.folder,
            weight_version=str(weights.version),
            flush_cache=True,
        )

    async def _complete(self, request: Request, adapter: LoadedAdapter | None) -> Completion:
        meta = await self._generate(request, adapter, request.max_tokens)
        tokens = [token.id for token in meta.output_token_logprobs]
        # The server's own versions take no notice of adapters.
        versions = [adapter.version] * len(tokens) if adapter else _versions(meta.weight_versions)
        if not tokens or len(versions) != len(tokens):
            raise Died(
                f"SGLang at {self.url} sent a sample without this run's version on every token. "
                "It may have restarted, or be too old."
            )
        logprobs = [token.logprob for token in meta.output_token_logprobs]
        return Completion(tokens, logprobs, versions, truncated=meta.finish_reason.type == "length")

    async def _generate(
        self, request: Request, adapter: LoadedAdapter | None, max_tokens: int, **options: object
    ) -> _Meta:
        # Every setting is given, because the server would fill in a missing one from the model's own.
        sampling = {
            "max_new_tokens": max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop": request.stop,
        }
        try:
            reply = await self.client.post(
                "generate",
                input_ids=request.prompt,
                sampling_params=sampling,
                return_logprob=max_tokens > 0,
                # Older steps go first. Each value labels the server's metrics, so there must be few.
                priority=min(1, self._version - request.step),
                lora_path=adapter.name if adapter else None,
                **options,
            )
        except AzrError as error:
            if "adapter that has never been loaded" in str(error):
                raise Died(f"SGLang at {self.url} has lost its adapters. It may have restarted.") from None
            raise
        try:
            meta = msgspec.json.decode(reply, type=_Generated).meta_info
        except msgspec.DecodeError as error:
            raise AzrError(f"SGLang at {self.url} sent a reply that azr cannot read: {error}") from None
        if meta.finish_reason.type == "abort":  # it comes as a success, with part of a sample
            raise Fault(f"SGLang at {self.url} aborted a request: {meta.finish_reason.message}")
        return meta


def _versions(spans: list[_Span]) -> list[int]:
    """The version of each token that has one of azr's."""
    versions = []
    for span in spans:
        if span.version.isdecimal():
            versions += [int(span.version)] * (span.end - span.start)
    return versions
