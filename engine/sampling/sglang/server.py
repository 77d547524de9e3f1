"""Samples from one SGLang server, and changes its weights under running requests."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
import trio

from engine.concurrency import each
from engine.errors import AzrError, Died
from engine.messages import Completion, Request, Weights
from engine.sampling.sglang.http import Client, Fault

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


class _Token(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    id: int


class _Finish(msgspec.Struct):
    type: str
    message: str | None = None


class _Meta(msgspec.Struct):
    finish_reason: _Finish
    output_token_logprobs: list[_Token] = []
    weight_versions: list[_Span] = []


class _Generated(msgspec.Struct):
    meta_info: _Meta


class Server:
    """`transfer` gets a version into the paused server. By default the server reads the file itself."""

    def __init__(self, client: Client) -> None:
        self.client, self.url = client, client.url
        self.transfer: Callable[[Weights], Awaitable[object]] = self._read_file
        self._fingerprints: dict[str, int] = {}
        self._checksums: dict[str, list[str]] = {}

    async def answers(self, route: str) -> bool:
        """`model_info` answers even while generation is paused; `health` only while it works."""
        try:
            await self.client.get(route)
        except (Fault, Died):
            return False
        return True

    async def recovers(self) -> bool:
        """Whether it generates again. One whose scheduler has hung still answers `model_info`."""
        with suppress(Fault, Died):
            await self.client.post("continue_generation")
        return await self.answers("health")

    async def sample(self, request: Request) -> list[Completion]:
        if request.n > 1:
            # Cache the prompt first, or samples that arrive together would each compute it.
            await self._generate(request, max_tokens=0)
        return await each(lambda _: self._complete(request), range(request.n))

    async def load(self, weights: Weights) -> None:
        try:
            # Retracted requests are prefilled again, and the update flushes the prefix cache.
            await self.client.post("pause_generation", mode="retract")
            await self.transfer(weights)
            await self._verify(weights)
            await self.client.post("continue_generation")
        except BaseException:
            # The server may be someone else's, so it is not left paused.
            with trio.move_on_after(2, shield=True), suppress(AzrError):
                await self.client.post("continue_generation")
            raise

    async def _read_file(self, weights: Weights) -> None:
        await self.client.post(
            "update_weights_from_disk",
            model_path=weights.folder,
            weight_version=str(weights.version),
            flush_cache=True,
        )

    async def _verify(self, weights: Weights) -> None:
        """Every tensor that the learner changed must have changed here.

        SGLang skips a name that it does not know, and reports success. Its checksums depend on its device
        and sharding, so they are compared with its own earlier ones.
        """
        checksums: dict[str, list[str]] = {}
        for rank in msgspec.json.decode(await self.client.post("weights_checker", action="checksum"))[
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
                    "It must serve the same model, unquantized, and see the weights at the same path."
                )
        self._fingerprints, self._checksums = weights.fingerprints, checksums

    async def _complete(self, request: Request) -> Completion:
        meta = await self._generate(request, request.max_tokens)
        tokens, versions = [token.id for token in meta.output_token_logprobs], list[int]()
        for span in meta.weight_versions:
            if span.version.isdecimal():
                versions += [int(span.version)] * (span.end - span.start)
        if not tokens or len(versions) != len(tokens):
            raise Died(
                f"SGLang at {self.url} sent a sample without this run's version on every token. "
                "It may have restarted, or be older than 0.5.23."
            )
        logprobs = [token.logprob for token in meta.output_token_logprobs]
        return Completion(tokens, logprobs, versions, truncated=meta.finish_reason.type == "length")

    async def _generate(self, request: Request, max_tokens: int) -> _Meta:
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
        reply = await self.client.post(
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
            raise Fault(f"SGLang at {self.url} aborted a request: {meta.finish_reason.message}")
        return meta
