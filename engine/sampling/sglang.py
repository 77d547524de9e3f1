"""Samples from SGLang servers over HTTP, and changes their weights under running requests."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
import msgspec
import structlog
import trio

from engine.concurrency import each
from engine.errors import AzrError
from engine.messages import Completion, Request, Weights

log = structlog.get_logger()

_RETRY_DELAYS = (0.0, 0.5, 1.0, 2.0)
# The tensors that SGLang stores joined, by the name that it gives to the whole.
_FUSED = {
    ".q_proj.": ".qkv_proj.",
    ".k_proj.": ".qkv_proj.",
    ".v_proj.": ".qkv_proj.",
    ".gate_proj.": ".gate_up_proj.",
    ".up_proj.": ".gate_up_proj.",
}


class _Span(msgspec.Struct):
    version: str
    start: int
    end: int


class _Finish(msgspec.Struct):
    type: str
    message: str | None = None


class _Meta(msgspec.Struct):
    finish_reason: _Finish
    output_token_logprobs: list[tuple[float, int, None]] = []
    weight_versions: list[_Span] = []


class _Generated(msgspec.Struct):
    meta_info: _Meta


class _Fault(AzrError):
    """A failure that another try may not meet."""


class Server:
    """One SGLang server. `open_requests` is its load as far as this run knows."""

    def __init__(self, url: str, client: httpx2.AsyncClient) -> None:
        self.url, self._client = url.rstrip("/"), client
        self.open_requests = 0
        self._fingerprints: dict[str, int] = {}
        self._checksums: dict[str, list[str]] = {}

    async def is_up(self) -> bool:
        """Asks a route that answers even while generation is paused."""
        try:
            await self._call("GET", "model_info")
        except _Fault:
            return False
        return True

    async def sample(self, request: Request) -> list[Completion]:
        self.open_requests += request.n
        try:
            if request.n > 1:
                # Cache the prompt first, or samples that arrive together would each compute it.
                await self._generate(request, max_tokens=0)
            return await each(lambda _: self._complete(request), range(request.n))
        finally:
            self.open_requests -= request.n

    async def load(self, weights: Weights) -> None:
        try:
            # Retracted requests are prefilled again, and the update flushes the prefix cache.
            await self._call("POST", "pause_generation", mode="retract")
            await self._call(
                "POST",
                "update_weights_from_disk",
                model_path=weights.folder,
                weight_version=str(weights.version),
                flush_cache=True,
            )
            await self._verify(weights)
        except BaseException:
            # The server may be someone else's, so it is not left paused.
            with trio.move_on_after(2, shield=True), suppress(AzrError):
                await self._call("POST", "continue_generation")
            raise
        await self._call("POST", "continue_generation")

    async def _verify(self, weights: Weights) -> None:
        """Every tensor that the learner changed must have changed here.

        SGLang skips a name that it does not know, and reports success. Its checksums depend on its device
        and sharding, so they are compared with its own earlier ones.
        """
        checksums: dict[str, list[str]] = {}
        for rank in msgspec.json.decode(await self._call("POST", "weights_checker", action="checksum"))[
            "ranks"
        ]:
            for name, checksum in rank["checksums"].items():
                checksums.setdefault(name, []).append(checksum)
        for name, fingerprint in weights.fingerprints.items():
            fused = (name.replace(part, whole) for part, whole in _FUSED.items() if part in name)
            theirs = name if name in checksums else next(fused, name)
            changed = self._fingerprints.get(name, fingerprint) != fingerprint
            if theirs not in checksums or (changed and checksums[theirs] == self._checksums[theirs]):
                raise AzrError(
                    f"SGLang at {self.url} reported loading version {weights.version}, but ignored {name}. "
                    "It must serve the same model, unquantized, and see the run directory at the same path."
                )
        self._fingerprints, self._checksums = weights.fingerprints, checksums

    async def _complete(self, request: Request) -> Completion:
        meta = await self._generate(request, request.max_tokens)
        tokens = [token for _, token, _ in meta.output_token_logprobs]
        spans = [span for span in meta.weight_versions if span.version.isdecimal()]
        versions = [int(span.version) for span in spans for _ in range(span.start, span.end)]
        if not tokens or len(versions) != len(tokens):
            raise AzrError(
                f"SGLang at {self.url} sent a sample without this run's version on every token. "
                "It may have restarted, or be older than 0.5.23."
            )
        logprobs = [logprob for logprob, _, _ in meta.output_token_logprobs]
        return Completion(tokens, logprobs, versions, truncated=meta.finish_reason.type == "length")

    async def _generate(self, request: Request, max_tokens: int) -> _Meta:
        # Every setting is given, because the server would fill in a missing one from the model's own.
        sampling = {
            "max_new_tokens": max_tokens,
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop": request.stop,
        }
        reply = await self._call(
            "POST",
            "generate",
            input_ids=request.prompt,
            sampling_params=sampling,
            return_logprob=max_tokens > 0,
            priority=-request.step,
        )
        try:
            meta = msgspec.json.decode(reply, type=_Generated).meta_info
        except msgspec.DecodeError as error:
            raise AzrError(f"SGLang at {self.url} sent a reply that azr cannot read: {error}") from None
        if meta.finish_reason.type == "abort":  # it comes as a success, with part of a sample
            raise _Fault(f"SGLang at {self.url} aborted a request: {meta.finish_reason.message}")
        return meta

    async def _call(self, method: str, route: str, **body: Any) -> bytes:
        try:
            response = await self._client.request(
                method, f"{self.url}/{route}", content=msgspec.json.encode(body) if method == "POST" else None
            )
        except httpx2.TransportError as error:
            raise _Fault(f"Cannot reach SGLang at {self.url}: {str(error) or type(error).__name__}") from None
        if response.status_code != 200:
            failure = _Fault if response.is_server_error else AzrError
            raise failure(
                f"SGLang at {self.url} answered /{route} with {response.status_code}: {response.text[:400]}"
            )
        return response.content


class SGLangSampler:
    """Sends each request, with all its samples, to the least loaded server."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self.servers = servers

    async def sample(self, request: Request) -> list[Completion]:
        for delay in _RETRY_DELAYS:
            try:
                return await self._least_loaded().sample(request)
            except* _Fault as faults:
                log.debug("request retried", step=request.step, cause=str(faults.exceptions[0]))
            await trio.sleep(delay)
        return await self._least_loaded().sample(request)

    async def load(self, weights: Weights) -> None:
        await each(lambda server: server.load(weights), self.servers)

    def _least_loaded(self) -> Server:
        return min(self.servers, key=lambda server: server.open_requests)


@asynccontextmanager
async def connect(urls: Sequence[str]) -> AsyncIterator[SGLangSampler]:
    async with httpx2.AsyncClient(
        headers={"content-type": "application/json"},
        # A sample takes as long as it takes; the run's stall watch is its deadline.
        timeout=httpx2.Timeout(None, connect=30),
        # The server drops a connection that has been idle for 5 s.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=3),
        trust_env=False,
    ) as client:
        yield SGLangSampler([Server(url, client) for url in urls])
