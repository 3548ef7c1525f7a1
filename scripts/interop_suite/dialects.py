"""Each agent's model protocol: the vendor's streaming API, and the agent's tool names and parameters."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

FINAL_MESSAGE = "The script is finished."


@dataclass(frozen=True)
class ScriptedToolCall:
    id: str
    name: str
    arguments: dict | str  # a string for a tool with a custom grammar

    def resolve_name(self, tools):
        """Adapt the name to `tools`: with local reads, claude-code-acp offers Read, not mcp__acp__Read."""
        if any(tool.get("name") == self.name for tool in tools):
            return self
        return replace(self, name=self.name.replace("mcp__acp__Read", "Read"))


def _format_event(data, name=None):
    event_line = f"event: {name}\n" if name else ""
    return f"{event_line}data: {json.dumps(data)}\n\n"


def _get_openai_results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def _format_openai_stream(call):
    if call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        delta = {"tool_calls": [{"index": 0, "id": call.id, "type": "function", "function": function}]}
    else:
        delta = {"content": FINAL_MESSAGE}
    choices = [
        {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": None},
        {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"},
    ]
    chunk = {"id": "scripted", "object": "chat.completion.chunk", "created": 0, "model": "mock"}
    return "".join(_format_event({**chunk, "choices": [choice]}) for choice in choices) + "data: [DONE]\n\n"


def _get_gemini_results(request):
    parts = [part for content in request["contents"] for part in content["parts"]]
    return [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]


def _format_gemini_stream(call):
    part = {"functionCall": {"name": call.name, "args": call.arguments}} if call else {"text": FINAL_MESSAGE}
    return _format_event(
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    )


def _get_anthropic_results(request):
    contents = [message["content"] for message in request["messages"]]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    return [block["content"] for block in blocks if block["type"] == "tool_result"]


def _format_anthropic_stream(call):
    if call:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": FINAL_MESSAGE}
    usage = {"input_tokens": 1, "output_tokens": 1}
    # Claude merges messages that share an id.
    message = {"id": f"msg_{call.id if call else 'last'}", "role": "assistant", "model": "mock"}
    events = {
        "message_start": {"message": {**message, "type": "message", "content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
        "message_stop": {},
    }
    return "".join(_format_event({"type": name, **data}, name) for name, data in events.items())


def _get_responses_results(request):
    return [item["output"] for item in request["input"] if item.get("type", "").endswith("_call_output")]


def _format_responses_stream(call):
    if not call:
        item = {"type": "message", "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": FINAL_MESSAGE}]
    elif isinstance(call.arguments, str):
        item = {"type": "custom_tool_call", "call_id": call.id, "name": call.name, "input": call.arguments}
    else:
        item = {"type": "function_call", "call_id": call.id, "name": call.name}
        item["arguments"] = json.dumps(call.arguments)
    events = {
        "response.created": {"response": {"id": "scripted"}},
        "response.output_item.done": {"item": item},
        "response.completed": {"response": {"id": "scripted"}},
    }
    return "".join(_format_event({"type": name, **data}, name) for name, data in events.items())


@dataclass(frozen=True)
class ModelApi:
    route: str  # path suffix of a streaming request
    get_tool_results: Callable[[dict], list]  # extracts all tool results from a request
    format_stream: Callable[[ScriptedToolCall | None], str]  # encodes a tool call; None ends the turn


OPENAI = ModelApi("/chat/completions", _get_openai_results, _format_openai_stream)
RESPONSES = ModelApi("/responses", _get_responses_results, _format_responses_stream)
GEMINI = ModelApi(":streamGenerateContent", _get_gemini_results, _format_gemini_stream)
ANTHROPIC = ModelApi("/messages", _get_anthropic_results, _format_anthropic_stream)


def _define_tool(name, *parameters, **fixed_arguments):
    """Return a function that maps values for `parameters` to the tool's name and arguments."""
    return lambda *values: (name, dict(zip(parameters, values, strict=True)) | fixed_arguments)


def _build_patch_call(*lines):
    return "apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch\n"])


def _prefix_lines(prefix, text):
    return [prefix + line for line in text.splitlines()]


@dataclass(frozen=True)
class AgentDialect:
    api: ModelApi
    read: Callable  # path
    write: Callable  # path, content
    edit: Callable  # path, old lines, new lines
    shell: Callable  # command


def _make_claude_dialect(prefix):
    return AgentDialect(
        ANTHROPIC,
        _define_tool(f"{prefix}Read", "file_path"),
        _define_tool(f"{prefix}Write", "file_path", "content"),
        _define_tool(f"{prefix}Edit", "file_path", "old_string", "new_string"),
        _define_tool("Bash", "command"),
    )


_QWEN = AgentDialect(
    OPENAI,
    _define_tool("read_file", "file_path"),
    _define_tool("write_file", "file_path", "content"),
    _define_tool("edit", "file_path", "old_string", "new_string"),
    _define_tool("run_shell_command", "command"),
)
_CODEX = AgentDialect(
    RESPONSES,
    lambda path: ("exec_command", {"cmd": shlex.join(["cat", path])}),
    lambda path, content: _build_patch_call(f"*** Add File: {path}", *_prefix_lines("+", content)),
    lambda path, old, new: _build_patch_call(
        f"*** Update File: {path}", "@@", *_prefix_lines("-", old), *_prefix_lines("+", new)
    ),
    _define_tool("exec_command", "cmd", yield_time_ms=30_000),
)

DIALECTS = {
    "qwen": _QWEN,
    "gemini": replace(
        _QWEN,
        api=GEMINI,
        edit=_define_tool(
            "replace", "file_path", "old_string", "new_string", instruction="Replace the text."
        ),
    ),
    "claude-code-acp": _make_claude_dialect("mcp__acp__"),
    "claude-agent-acp": _make_claude_dialect(""),
    "codex-acp": _CODEX,
    "zed-codex-acp": _CODEX,
    "opencode": AgentDialect(
        OPENAI,
        _define_tool("read", "filePath"),
        _define_tool("write", "filePath", "content"),
        _define_tool("edit", "filePath", "oldString", "newString"),
        _define_tool("bash", "command"),
    ),
    "copilot": AgentDialect(
        OPENAI,
        _define_tool("view", "path"),
        _define_tool("create", "path", "file_text"),
        _define_tool("edit", "path", "old_str", "new_str"),
        _define_tool("bash", "command", description="Run the command."),
    ),
    "kimi": AgentDialect(
        OPENAI,
        _define_tool("Read", "path"),
        _define_tool("Write", "path", "content"),
        _define_tool("Edit", "path", "old_string", "new_string"),
        _define_tool("Bash", "command"),
    ),
    "vibe": AgentDialect(
        OPENAI,
        _define_tool("read_file", "path"),
        _define_tool("write_file", "path", "content"),
        _define_tool("edit", "file_path", "old_string", "new_string"),
        _define_tool("bash", "command"),
    ),
}
