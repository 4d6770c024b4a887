"""One response store for all the replicas, so that any of them can go on from any response."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ray.exceptions import RayError

from server.errors import ApiError
from server.inference.response_store import ResponseStore, ResponseStores, StoredResponse

Result = TypeVar("Result")

STORE = "responses"  # the actor's name
_PATIENCE_SECONDS = 5
_threads = ThreadPoolExecutor(32, "store")  # they only wait, and a store that is frozen holds up no other work


class StoreKeeper:
    """The actor that holds the responses in its memory. It takes one call at a time."""

    def __init__(self, most_bytes: int) -> None:
        self._stores = ResponseStores(most_bytes)

    def call(self, tenant: str, method: str, *arguments: Any) -> Any:
        """What a method of this key's store returns, or the ApiError that it raises."""
        try:
            return getattr(self._stores.of(tenant), method)(*arguments)
        except ApiError as error:
            return error

    def ping(self) -> None:
        """Shows that it lives."""


class SharedStores(ResponseStores):
    """Every key's responses, as a replica or an endpoint reaches them."""

    def __init__(self, keeper: Any, most_bytes: int) -> None:
        super().__init__(most_bytes)
        self._keeper = keeper

    def of(self, tenant: str) -> "SharedStore":
        return SharedStore(self._keeper, tenant, self._most_bytes)


class SharedStore(ResponseStore):
    """One key's responses. Its plain methods wait for the actor, so the event loop reaches them through `consult`."""

    def __init__(self, keeper: Any, tenant: str, most_bytes: int) -> None:
        super().__init__(most_bytes)
        self._keeper = keeper
        self._tenant = tenant

    async def consult(self, work: Callable[[ResponseStore], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(_threads, work, self)

    def put(self, response_id: str, entry: StoredResponse) -> bool:
        with contextlib.suppress(ApiError):
            return entry.size <= self._most_bytes and bool(self._call("put", response_id, entry))
        return False

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        stored: StoredResponse = self._call("get", response_id, param)
        return stored

    def delete(self, response_id: str) -> None:
        self._call("delete", response_id)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            result = self._keeper.call.remote(self._tenant, method, *arguments).future().result(_PATIENCE_SECONDS)
        except (RayError, TimeoutError):
            raise ApiError(503, "The store of responses cannot be reached. Try again shortly.") from None
        if isinstance(result, ApiError):
            raise result
        return result
