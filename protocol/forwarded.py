"""The future of a request that was forwarded to another peer."""

import asyncio
from typing import Any


class ForwardedFuture[T](asyncio.Future[T]):
    """May stay pending indefinitely at no cost, so it is exempt from a connection's request limits.

    It cannot be cancelled, because only the other peer knows whether the request was executed.
    """

    def cancel(self, msg: Any = None) -> bool:
        return False
