"""Routes that move files: blobs, results and checkpoints."""

from collections.abc import AsyncIterator
from contextlib import closing
from typing import Annotated

from litestar import get, post, put
from litestar.exceptions import InternalServerException
from litestar.params import FromPath, FromQuery, JSONBody
from litestar.response import Stream
from msgspec import Meta

from gangrun.model.errors import InvalidError, NotFoundError
from gangrun.model.files import Digest, NodeResults, Prune
from gangrun.server.api import agent_rights, checkpoint_rights
from gangrun.server.api.access import FOR_AGENTS, FOR_OWNER, FOR_USERS_AND_AGENTS, caller_of
from gangrun.server.api.auditing import UNAUDITED
from gangrun.server.api.requests import MAX_MESSAGE_BYTES, Call, JobId, convert, services_of
from gangrun.server.blobs import BlobUpload
from gangrun.server.db import history
from gangrun.server.threads import in_thread, iterate_in_thread
from gangrun.transport import pack
from gangrun.transport.disk import CHUNK, PartialFile, disk_errors
from gangrun.transport.protocol import MAX_DIGESTS
from gangrun.transport.stores.base import changed

_BYTES = "application/octet-stream"
_SHARED, _AGENTS = FOR_USERS_AND_AGENTS | UNAUDITED, FOR_AGENTS | UNAUDITED


@post("/blobs/missing", status_code=200, opt=_SHARED)
async def find_missing_blobs(request: Call, data: JSONBody[list[str]]) -> list[str]:
    """Those of these SHA-256 digests that the server lacks."""
    return await in_thread(services_of(request).blobs.missing, _digests(data))


@post("/blobs/sizes", status_code=200, opt=_SHARED)
async def measure_blobs(request: Call, data: JSONBody[list[str]]) -> list[int]:
    return await in_thread(services_of(request).blobs.sizes, await _readable(request, data))


@put("/blobs", status_code=204, opt=_SHARED, request_max_body_size=None)
async def upload_blobs(request: Call) -> None:
    """The body is a pack: for each blob its SHA-256, its size in 8 little-endian bytes, and its content."""
    with closing(BlobUpload(services_of(request).blobs)) as upload:
        async for chunk in _body(request):
            await in_thread(upload.feed, chunk)
        await in_thread(upload.finish)


@post("/blobs/fetch", status_code=200, opt=_SHARED, media_type=_BYTES)
async def fetch_blobs(request: Call, data: JSONBody[list[str]]) -> Stream:
    """These blobs, as a pack."""
    blobs = services_of(request).blobs
    sizes = await in_thread(blobs.sizes, await _readable(request, data))
    return Stream(iterate_in_thread(pack.coalesce(blobs.packed(data, sizes))))


@put(
    "/jobs/{job_id:str}/results/{node:str}",
    status_code=204,
    opt=_AGENTS,
    request_max_body_size=MAX_MESSAGE_BYTES,
)
async def upload_results(
    request: Call, job_id: JobId, node: FromPath[str], uid: FromQuery[str], data: JSONBody[NodeResults]
) -> None:
    """Upload the blobs first. A later attempt's results replace an earlier one's, and never the reverse."""
    services = services_of(request)
    agent_rights.require_node(services.writer.core.cluster, caller_of(request), job_id, node)
    job = services.job(job_id)
    if job.uid != uid:
        raise NotFoundError(
            f"This server's job {job_id} is another one than these results are from: drop them."
        )
    ran = 1 <= data.attempt <= len(job.attempts) and node in job.attempts[data.attempt - 1].nodes
    if data.node != node or not ran:
        raise InvalidError(
            f"Attempt {data.attempt} of job {job_id} did not run on {data.node!r}: check both."
        )
    for manifest in (data.workdir, data.output_dir):
        if manifest.files or manifest.links or manifest.empty_folders:
            await in_thread(services.blobs.check_whole, manifest)
    history.save_results(services.database, job_id, data)


@get("/jobs/{job_id:str}/results", opt=FOR_OWNER)
async def list_results(request: Call, job_id: JobId) -> list[NodeResults]:
    """The latest attempt first, then by node rank."""
    services = services_of(request)
    return await in_thread(history.list_results, services.database, services.job(job_id).id)


@put("/checkpoint-files", status_code=204, opt=_AGENTS, request_max_body_size=None)
async def upload_checkpoint_file(request: Call, key: FromQuery[str], digest: FromQuery[str]) -> None:
    """The body is the file. It is verified, and on disk before this answers."""
    checkpoint_rights.check_writer(services_of(request), caller_of(request), key)
    shelf = services_of(request).checkpoints.shelf
    doing = f"write in the server's checkpoint store {shelf.name}"
    with disk_errors(doing), await in_thread(PartialFile, shelf.scratch) as partial:
        async for chunk in _body(request):
            await in_thread(partial.write, chunk)
        if partial.digest != digest:
            raise changed(key)
        await in_thread(shelf.put, key, partial)


@get("/checkpoint-files", opt=_SHARED, media_type=_BYTES)
async def fetch_checkpoint_file(request: Call, key: FromQuery[str]) -> Stream:
    """410 means that the store is there and the file is not."""
    checkpoint_rights.check_reader(services_of(request), caller_of(request), key)
    return Stream(iterate_in_thread(await in_thread(services_of(request).checkpoints.read, key)))


@post("/checkpoint-files/check", status_code=204, opt=_AGENTS)
async def check_checkpoint_store(request: Call) -> None:
    await in_thread(services_of(request).checkpoints.check)


@post("/checkpoint-files/prune", status_code=204)
async def prune_checkpoint_store(request: Call, data: JSONBody[Prune]) -> None:
    await in_thread(services_of(request).checkpoints.prune, data)


_Digests = Annotated[list[Digest], Meta(max_length=MAX_DIGESTS)]


def _digests(words: list[str]) -> list[str]:
    return convert(words, _Digests)


async def _readable(request: Call, words: list[str]) -> list[str]:
    """For any other caller the digest is the right: it is told only to a job's user and its nodes."""
    services, digests = services_of(request), _digests(words)
    if job := caller_of(request).job:
        await in_thread(agent_rights.check_blobs, services.blobs, services.job(job), digests)
    return digests


async def _body(request: Call) -> AsyncIterator[bytes]:
    """In pieces that are worth a trip to a thread."""
    gathered = bytearray()
    try:
        async for piece in request.stream():
            gathered += piece
            if len(gathered) >= CHUNK:
                yield bytes(gathered)
                gathered.clear()
    except InternalServerException:
        raise InvalidError("The upload was cut short: send it again.") from None
    yield bytes(gathered)


ROUTES = [
    *(find_missing_blobs, measure_blobs, upload_blobs, fetch_blobs, upload_results, list_results),
    *(upload_checkpoint_file, fetch_checkpoint_file, check_checkpoint_store, prune_checkpoint_store),
]
