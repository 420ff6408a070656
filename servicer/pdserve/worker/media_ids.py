"""Tells a router which ids a worker has, and moves their files between workers."""

import asyncio
from collections.abc import Sequence
from typing import cast, get_args

from pdserve.worker.files import Files, Scope, loaded
from pdserve_engine import limits
from pdserve_engine.errors import invalid, unknown_media
from pdserve_engine.types import LoadedMedia, Modality
from pdserve_proto.v1 import worker_pb2 as wb


def _bounded(media: Sequence[wb.NamedMedia]) -> Sequence[wb.NamedMedia]:
    limits.at_most(len(media), limits.MEDIA_COUNT, "the number of media ids", "media")
    return media


def find(files: Files, request: wb.FindMediaRequest) -> wb.FindMediaResponse:
    scope, response = Scope(request.caller, request.cache_salt), wb.FindMediaResponse()
    for wanted in {each.uuid: each for each in _bounded(request.media)}.values():
        current = files.named(scope, wanted.uuid)
        if digest := wanted.digest or current:
            found = response.media.add(uuid=wanted.uuid, digest=digest, current=digest == current)
            if file := files.get(digest):
                found.size = len(file.data)
                if request.with_data:
                    found.modality, found.frame_list, found.data = file.modality, file.frame_list, file.data
    return response


def forget(files: Files, request: wb.ForgetMediaRequest) -> None:
    scope = Scope(request.caller, request.cache_salt)
    for latest in _bounded(request.media):
        if files.named(scope, latest.uuid) != latest.digest:
            files.take_id(scope, latest.uuid)


async def take(files: Files, scope: Scope, media: Sequence[wb.NamedMedia]) -> dict[str, LoadedMedia]:
    """The files that a router has settled on for a request's ids. It brings a copy of those that the worker lacks."""
    taken = {each.uuid: file for each in _bounded(media) if (file := files.get(each.digest))}
    if missing := [each.uuid for each in media if each.uuid not in taken and not each.data]:
        raise unknown_media(missing)
    for copy in (each for each in media if each.data):
        if copy.modality not in get_args(Modality):
            raise invalid("pass each copy on as FindMedia gave it", "named_media")
        file = await asyncio.to_thread(loaded, cast(Modality, copy.modality), copy.data, copy.frame_list)
        files.keep(taken.setdefault(copy.uuid, file))
        if copy.current and not files.named(scope, copy.uuid):
            files.give_id(scope, copy.uuid, file)
    return taken
