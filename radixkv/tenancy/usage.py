"""The tokens that a request is billed for, and their price."""

from collections.abc import Iterable
from decimal import Decimal, localcontext
from typing import NamedTuple, Protocol

from radixkv.config.tenants import Prices

_MILLION = 1_000_000
# Enough for the largest price times the largest count, so that only storage is ever rounded.
DIGITS = 60
_STORAGE_STEP = Decimal("1e-15")


class Claimed(Protocol):
    """What a prompt's holds cover: a part that was already held, then new one-hour and five-minute parts."""

    @property
    def read_tokens(self) -> int: ...
    @property
    def written_1h_tokens(self) -> int: ...
    @property
    def written_5m_tokens(self) -> int: ...


class Usage(NamedTuple):
    """Tokens by price. The first four add up to the prompt."""

    uncached_tokens: int = 0
    read_tokens: int = 0
    written_5m_tokens: int = 0
    written_1h_tokens: int = 0
    output_tokens: int = 0
    stored_token_seconds: int = 0

    @property
    def written_tokens(self) -> int:
        return self.written_5m_tokens + self.written_1h_tokens

    @property
    def prompt_tokens(self) -> int:
        return self.uncached_tokens + self.read_tokens + self.written_tokens

    def by_price(self) -> dict[str, int]:
        return {
            name.removesuffix("_tokens"): getattr(self, name)
            for name in self._fields
            if name.endswith("_tokens")
        }

    def charge(self, prices: Prices) -> Decimal:
        with localcontext(prec=DIGITS):
            storage = (self.stored_token_seconds * prices.storage / (3600 * _MILLION)).quantize(_STORAGE_STEP)
            tokens = (
                self.uncached_tokens * prices.input
                + self.read_tokens * prices.cached_input
                + self.written_5m_tokens * prices.cache_write
                + self.written_1h_tokens * prices.cache_write_1h
                + self.output_tokens * prices.output
            )
            return tokens / _MILLION + storage

    def savings(self, prices: Prices) -> Decimal:
        """What the cache saved. It is negative when writes and storage cost more than reads saved."""
        plain = Usage(uncached_tokens=self.prompt_tokens, output_tokens=self.output_tokens)
        with localcontext(prec=DIGITS):
            return plain.charge(prices) - self.charge(prices)


def total(parts: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*parts, strict=True)))


def divide(
    prompt_tokens: int, cached_tokens: int, claim: Claimed | None, output_tokens: int, promised: bool = True
) -> Usage:
    """Divides a prompt's tokens among the prices.

    What the engine reused is read, and never written. What was held but computed again is read if that was
    `promised`, and else plain input.
    """
    held = long_end = short_end = 0
    if claim is not None:
        held = claim.read_tokens
        long_end = held + claim.written_1h_tokens
        short_end = long_end + claim.written_5m_tokens
    start = min(max(cached_tokens, held), prompt_tokens)
    read = start if promised else min(cached_tokens, prompt_tokens)
    long_end, short_end = (min(max(end, start), prompt_tokens) for end in (long_end, short_end))
    uncached = prompt_tokens - read - (short_end - start)
    return Usage(uncached, read, short_end - long_end, long_end - start, output_tokens)
