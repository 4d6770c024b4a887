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
    """The actor. It takes one call at a time."""

    def __init__(self, most_bytes: int) -> None:
        self._stores = ResponseStores(most_bytes)

    def call(self, tenant: str, method: str, *arguments: Any) -> tuple[bool, Any]:
        """Whether it succeeded, and the result or else the error's fields."""
        try:
            return True, getattr(self._stores.of(tenant), method)(*arguments)
        except ApiError as error:
            return False, (error.status, error.message, error.param, error.code)

    def ping(self) -> None:
        pass


class SharedStores(ResponseStores):
    def __init__(self, keeper: Any, most_bytes: int) -> None:
        super().__init__(most_bytes)
        self._keeper = keeper

    def of(self, tenant: str) -> "SharedStore":
        return SharedStore(self._keeper, tenant, self._most_bytes)


class SharedStore(ResponseStore):
    def __init__(self, keeper: Any, tenant: str, most_bytes: int) -> None:
        super().__init__(most_bytes)
        self._keeper, self._tenant = keeper, tenant

    async def consult(self, work: Callable[[ResponseStore], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(_threads, work, self)

    def put(self, response_id: str, entry: StoredResponse) -> bool:
        with contextlib.suppress(ApiError):
            return entry.size <= self._most_bytes and bool(self._call("put", response_id, entry))
        return False

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        return StoredResponse(*self._call("get", response_id, param))

    def delete(self, response_id: str) -> None:
        self._call("delete", response_id)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            done, result = self._keeper.call.remote(self._tenant, method, *arguments).future().result(_PATIENCE_SECONDS)
        except (RayError, TimeoutError):
            raise ApiError(503, "The store of responses cannot be reached. Try again shortly.") from None
        if not done:
            raise ApiError(*result)
        return result
