"""No stored or sent key is derived from a Python name."""

import attrs
import pytest

from acp_server.fs.events import AuditEvent, ChangeEvent, NetworkEvent
from acp_server.options import SWITCH, OptionSet, option
from acp_server.protocol.params import ParamsError, param, structure, unstructure


def test_parameters_use_their_declared_keys():
    @attrs.define
    class Request:
        python_name: str = param("wireKey")

    assert unstructure(structure({"wireKey": "a"}, Request)) == {"wireKey": "a"}
    with pytest.raises(ParamsError, match="wireKey is missing"):
        structure({"pythonName": "a", "python_name": "a"}, Request)


def test_field_without_a_key_is_an_error():
    @attrs.define
    class Request:
        path: str

    for convert in (lambda: structure({"path": "a"}, Request), lambda: unstructure(Request("a"))):
        with pytest.raises(TypeError, match="'path' has no JSON key"):
            convert()


def test_options_use_their_declared_names():
    class Example(OptionSet):
        python_name: bool = option("cli-name", SWITCH, "", True)

    assert [(declared.name, declared.negated_name) for declared in Example.options] == [
        ("cli-name", "no-cli-name")
    ]
    assert Example.from_options("host", {"cli-name": False}).python_name is False


@pytest.mark.parametrize(
    "event",
    [
        AuditEvent(0, "route", None, "read", "/a", error_kind="io_error"),
        ChangeEvent(path="/a", change="added"),
        NetworkEvent(host="example.com", port=1, result="reached"),
    ],
)
def test_every_field_of_an_audit_event_has_a_key(event):
    for field in attrs.fields(type(event)):
        value = 7.0 if field.type is float else "other"
        assert attrs.evolve(event, **{field.name: value}).to_json() != event.to_json(), field.name
