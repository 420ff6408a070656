"""Tells a router which media files a worker has, and moves them between workers."""

import asyncio
from collections.abc import Sequence
from typing import cast, get_args

from pdserve.worker.media.directory import Directory
from pdserve.worker.media.fetch import is_url
from pdserve.worker.media.files import Files, Scope, loaded
from pdserve_engine import limits
from pdserve_engine.errors import invalid, unknown_media
from pdserve_engine.types import LoadedMedia, Media, Modality
from pdserve_proto.v1 import worker_pb2 as wb


def _bounded(media: Sequence[wb.NamedMedia]) -> Sequence[wb.NamedMedia]:
    limits.at_most(len(media), limits.MEDIA_COUNT, "the number of media ids", "media")
    return media


def find(files: Files, directory: Directory, request: wb.FindMediaRequest) -> wb.FindMediaResponse:
    scope, response = Scope(request.caller, request.cache_salt), wb.FindMediaResponse()
    for wanted in {each.uuid or each.digest: each for each in _bounded(request.media)}.values():
        if told := directory.get(scope, wanted.uuid):
            entry = response.told.add(uuid=wanted.uuid, digest=told.digest, size=told.file_bytes, holder=told.holder)
            entry.told_number = told.told_number
        current = files.digest_of(scope, wanted.uuid)
        if digest := wanted.digest or current:
            found = response.media.add(uuid=wanted.uuid, digest=digest, current=digest == current)
            if file := files.get(scope, digest):
                found.size = len(file.data)
                if request.with_data:
                    found.modality, found.frame_list, found.data = file.modality, file.frame_list, file.data
    return response


def forget(files: Files, directory: Directory, request: wb.ForgetMediaRequest) -> None:
    scope = Scope(request.caller, request.cache_salt)
    if request.all_holders:
        directory.forget()
    if request.HasField("unreached"):
        directory.report(request.unreached)
    for latest in _bounded(request.media):
        directory.put(scope, latest)
        if files.digest_of(scope, latest.uuid) != latest.digest:
            files.unbind_id(scope, latest.uuid)


async def take(files: Files, scope: Scope, media: Sequence[wb.NamedMedia]) -> list[tuple[str, LoadedMedia]]:
    """The ids and files that a router chose for a request. Each file is in the cache, or comes as a copy."""
    # All files are looked up first, since keeping a copy could evict the others.
    found = [(each, files.get(scope, each.digest)) for each in _bounded(media)]
    if missing := [each.uuid for each, file in found if not (file or each.data)]:
        raise unknown_media(missing)
    taken = []
    for each, kept in found:
        file = kept or await _read_copy(each)
        files.keep(scope, file)
        if each.data and each.current and not files.digest_of(scope, each.uuid):
            files.bind_id(scope, each.uuid, file)
        taken.append((each.uuid, file))
    return taken


async def _read_copy(copy: wb.NamedMedia) -> LoadedMedia:
    if copy.modality not in get_args(Modality):
        raise invalid("pass each copy on as FindMedia gave it", "named_media")
    return await asyncio.to_thread(loaded, cast(Modality, copy.modality), copy.data, copy.frame_list)


def report(media: Sequence[Media], files: Sequence[LoadedMedia]) -> list[wb.NamedMedia]:
    """The files that a request has given ids, and then those that it has fetched."""
    sent = [(item, file) for item, file in zip(media, files, strict=True) if item.source is not None]
    given = {item.uuid: file for item, file in sent if item.uuid}
    fetched = {file.digest: file for item, file in sent if is_url(item.source)}
    listed = [*given.items(), *(("", file) for file in fetched.values())]
    return [wb.NamedMedia(uuid=uuid, digest=file.digest, size=len(file.data)) for uuid, file in listed]
