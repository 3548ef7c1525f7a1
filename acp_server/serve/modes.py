"""An agent's approval modes, which ACP offers either as session modes or as a config option."""

from typing import NamedTuple

from acp_server.protocol.jsonrpc import Message, filter_objects, get_object


class ApprovalModes(NamedTuple):
    available: list[str]
    config_id: str | None = None

    @classmethod
    def from_session_result(cls, session_result: Message) -> ApprovalModes:
        if modes := filter_objects(get_object(session_result, "modes").get("availableModes")):
            return cls([str(mode.get("id")) for mode in modes])
        for option in filter_objects(session_result.get("configOptions")):
            if option.get("category") == "mode":
                # The choices may be nested in groups.
                groups = filter_objects(option.get("options"))
                choices = [
                    choice for group in groups for choice in filter_objects(group.get("options", [group]))
                ]
                return cls([str(choice.get("value")) for choice in choices], option.get("id"))
        return cls([])

    def build_set_mode_request(self, mode: str) -> tuple[str, Message]:
        if self.config_id is None:
            return "session/set_mode", {"modeId": mode}
        return "session/set_config_option", {"configId": self.config_id, "value": mode}
