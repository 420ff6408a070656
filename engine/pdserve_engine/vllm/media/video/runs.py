"""Works out which packets some frames of a video need, without decoding any."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

# These standards fix every bit of a decoded frame, so any two decoders agree. Each packet holds one frame.
_EXACT_CODECS = ("h264", "hevc", "vp9", "av1")
# Where a codec's configuration gives the size of the length before each NAL unit.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}

_H264_SLICES, _H264_IDR, _H264_PARAMETERS = (1, 5), 5, (7, 8)
_HEVC_SLICES, _HEVC_ENTRIES, _HEVC_PARAMETERS = range(22), (19, 20, 21), (32, 33, 34)
_HEVC_UNREFERENCED = range(0, 16, 2)
# After one of these, a decoder drops some frames of an open GOP.
_HEVC_SPLICES = (16, 17, 18, 36, 37)


class Unproven(Exception):
    """A shortcut is not known to give this video's exact frames, so all of it has to be decoded."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unproven(otherwise)


class _Role(NamedTuple):
    """What a packet is to the others."""

    entry: bool
    """A decoder can start here."""
    referenced: bool = True
    """Another frame of its own temporal layer may need it. One of a higher layer always may."""
    layer: int = 0


def plan(decoder: Any, packets: Sequence[Any], times: Collection[int]) -> list[list[Any]]:
    """The runs of packets that give the frames at these times. Each run is decoded on its own."""
    roles = _roles(decoder, packets)
    shown = {packet.pts: place for place, packet in enumerate(packets) if not packet.is_discard}
    require(roles[0].entry and packets[0].pts <= min(shown), "it starts in the middle of a GOP")
    reordered = any(later.pts < earlier.pts for earlier, later in itertools.pairwise(packets))
    require(reordered or not decoder.has_b_frames, "its times may not be in the order of display")
    entries, top = [place for place, role in enumerate(roles) if role.entry], max(role.layer for role in roles)
    wanted, ends = {shown[time] for time in times}, dict[int, int]()
    for place in sorted(wanted):
        entry = bisect.bisect(entries, place) - 1
        while packets[entries[entry]].pts > packets[place].pts:  # The first frames of an open GOP need the one before.
            entry -= 1
        ends[entries[entry]] = place
    return [
        [packets[n] for n in range(start, end + 1) if n in wanted or roles[n].referenced or roles[n].layer < top]
        for start, end in sorted(ends.items())
    ]


def _roles(decoder: Any, packets: Sequence[Any]) -> list[_Role]:
    codec, configuration = decoder.codec.canonical_name, bytes(decoder.extradata or b"")
    require(codec in _EXACT_CODECS, "its codec has no shortcut")
    require(not any(each.is_corrupt or each.has_sidedata("new_extradata") for each in packets), "it is cut or joined")
    if codec not in _LENGTH_SIZE_AT:
        return [_Role(packet.is_keyframe) for packet in packets]
    require(configuration[:1] == b"\x01" and len(configuration) > _LENGTH_SIZE_AT[codec], "it is a byte stream")
    # FFmpeg reads an old x264's 4:4:4 correctly only if it has seen the first packet, which names the encoder.
    require(codec == "hevc" or not any(each in str(decoder.pix_fmt) for each in ("444", "gbr")), "it is 4:4:4")
    size, role = 1 + (configuration[_LENGTH_SIZE_AT[codec]] & 3), _h264_role if codec == "h264" else _hevc_role
    return [role(list(_units(memoryview(packet), size)), configuration) for packet in packets]


def _units(packet: memoryview, size: int) -> Iterator[memoryview]:
    while packet:
        end = size + int.from_bytes(packet[:size])
        require(size < end <= len(packet), "a packet is damaged")
        yield packet[size:end]
        packet = packet[end:]


def _require_known(parameters: Iterator[memoryview], configuration: bytes) -> None:
    require(all(bytes(unit) in configuration for unit in parameters), "its parameters change on the way")


def _h264_role(units: Sequence[memoryview], configuration: bytes) -> _Role:
    _require_known((unit for unit in units if unit[0] & 31 in _H264_PARAMETERS), configuration)
    slices = [unit[0] for unit in units if unit[0] & 31 in _H264_SLICES]
    require(slices, "a packet has no frame")
    return _Role(slices[0] & 31 == _H264_IDR, any(header >> 5 for header in slices))


def _hevc_role(units: Sequence[memoryview], configuration: bytes) -> _Role:
    _require_known((unit for unit in units if unit[0] >> 1 in _HEVC_PARAMETERS), configuration)
    require(not any(unit[0] >> 1 in _HEVC_SPLICES for unit in units), "it is joined")
    slices = [unit for unit in units if unit[0] >> 1 in _HEVC_SLICES and len(unit) > 1]
    require(slices, "a packet has no frame")
    kind = slices[0][0] >> 1
    return _Role(kind in _HEVC_ENTRIES, kind not in _HEVC_UNREFERENCED, slices[0][1] & 7)
