"""The Python side agrees with the contract."""

from pdserve.contract import errors
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb


def test_every_error_kind_has_a_rule_and_survives_the_wire():
    assert {f"ERROR_KIND_{kind.name}": kind.value for kind in errors.RULES} == dict(pb.ErrorKind.items()[1:])
    for kind in Kind:
        back = errors.from_proto(errors.to_proto(ServeError(kind, "cause", "field")))
        assert (back.kind, back.message, back.param) == (kind, "cause", "field")


def test_a_kind_from_a_later_release_reads_as_internal():
    assert errors.from_proto(pb.Error(kind=999)).kind is Kind.INTERNAL
