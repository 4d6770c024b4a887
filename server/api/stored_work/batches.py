"""OpenAI's batches."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from pydantic import Field

from server.api.fields import Fields
from server.api.front_end import front_end_of, tenant_of
from server.api.openapi_document import READING, Operation
from server.api.stored_work.files import ExpiresAfter
from server.http.body import read_body, validated
from server.http.reply import JsonResponse
from server.jobs.stored_work import StoredWork
from server.store.batch import BatchEndpoint, BatchJob

router = APIRouter()


class BatchBody(Fields):
    input_file_id: str
    endpoint: BatchEndpoint
    completion_window: Literal["24h"] = "24h"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )
    output_expires_after: ExpiresAfter | None = Field(None, description="Unset: its files stay until they are deleted.")


class BatchQuery(Fields):
    limit: int = Field(20, ge=1, le=100)
    after: str | None = None


class BatchList(Struct, tag_field="object", tag="list"):
    data: list[BatchJob]
    first_id: str
    last_id: str
    has_more: bool


@router.post("/v1/batches")
@Operation(BatchJob, (*READING, 507), BatchBody)
async def create_batch(request: Request) -> Response:
    """Runs the requests of an uploaded file, in the time that other requests leave, or else in a small share."""
    batches = _stored_work(request).batches
    body = await read_body(request, BatchBody, front_end_of(request).settings)
    seconds = body.output_expires_after.seconds if body.output_expires_after else None
    return JsonResponse(
        await batches.create(tenant_of(request), body.input_file_id, body.endpoint, body.metadata, seconds)
    )


@router.get("/v1/batches")
@Operation(BatchList, (400, 404))
async def list_batches(request: Request) -> Response:
    """The key's batches, the newest first. The query may hold `limit` and `after`."""
    stored_work = _stored_work(request)
    query = validated(dict(request.query_params), BatchQuery)
    found = await stored_work.batches.records.page(stored_work.owners[tenant_of(request)], query.after, query.limit + 1)
    page = found[: query.limit]
    first_id, last_id = (page[0].id, page[-1].id) if page else ("", "")
    return JsonResponse(BatchList(page, first_id, last_id, has_more=len(found) > len(page)))


@router.get("/v1/batches/{batch_id}")
@Operation(BatchJob, (400, 404))
async def get_batch(request: Request, batch_id: str) -> Response:
    """One batch, with its counts so far."""
    stored_work = _stored_work(request)
    return JsonResponse(await stored_work.batches.records.get(stored_work.owners[tenant_of(request)], batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
@Operation(BatchJob, (400, 404, 507))
async def cancel_batch(request: Request, batch_id: str) -> Response:
    """Stops a batch. Its results so far go to the output file, and the other requests to the error file."""
    return JsonResponse(await _stored_work(request).batches.cancel(tenant_of(request), batch_id))


def _stored_work(request: Request) -> StoredWork:
    return front_end_of(request).require_stored_work("Batches")
