"""Divides a request that the built-in sampler's cache could not hold at its full length."""

from msgspec.structs import replace

from engine.messages import Request


def pieces(request: Request, cache_tokens: float, max_running: int) -> list[Request]:
    """Requests that each fit, and that together give the same samples. One sample is never divided."""
    room = int((cache_tokens - len(request.prompt)) // request.max_tokens)
    size = max(1, min(room, max_running))
    starts = range(0, request.n, size)
    return [replace(request, first=first, n=min(size, request.n - first)) for first in starts]
