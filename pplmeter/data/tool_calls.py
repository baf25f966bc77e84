"""Normalization of tool calls and tool definitions to the schema of transformers."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

JsonObject = dict[str, Any]


def parse_json_list(value: Any, name: str) -> list[Mapping[str, Any]]:
    """Return `value`, which is one object, a list of them or their JSON, as a list.

    `name` is the field that holds `value`, for error messages.
    """
    if isinstance(value, str):
        value = parse_json(value, name) if value.strip() else []
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, Mapping) for item in items):
        raise ValueError(f"`{name}` must be a list of objects; got {value!r:.80}")
    return items


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"`{name}` is not valid JSON: {text!r:.80}") from None


def parse_tool_calls(value: Any, name: str) -> list[JsonObject]:
    """Return the calls in the field `name`, each with `function.arguments` a dict."""
    calls = []
    for raw_call in parse_json_list(value, name):
        function = raw_call.get("function") or raw_call
        if not isinstance(function, Mapping) or not function.get("name"):
            raise ValueError(f"a call in `{name}` has no name: {raw_call!r:.80}")
        arguments = function.get("arguments", function.get("parameters")) or {}
        while isinstance(arguments, str):  # some exporters encode the string again
            arguments = parse_json(arguments, "arguments")
        if not isinstance(arguments, Mapping):
            raise ValueError(f"`arguments` must be an object; got {arguments!r:.80}")
        function = {"name": str(function["name"]), "arguments": dict(arguments)}
        call_id = {"id": str(raw_call["id"])} if raw_call.get("id") else {}
        calls.append({**call_id, "type": "function", "function": function})
    return calls


def parse_tools(value: Any) -> list[JsonObject]:
    """Return the tool definitions in `value`. A bare function schema is wrapped."""
    return [
        dict(tool) if "function" in tool else {"type": "function", "function": tool}
        for tool in parse_json_list(value, "tools")
    ]


def link_tool_results(messages: list[JsonObject]) -> None:
    """Give each call in `messages` an id, and each result its call's id and name.

    Templates look these up. Results that have no id answer the calls in order.
    """
    function_names: dict[str, str] = {}
    pending_ids: deque[str] = deque()
    for message in messages:
        if message["role"] == "assistant":
            pending_ids.clear()
            for call in message.get("tool_calls", ()):
                call_id = call.setdefault("id", f"call{len(function_names):05}")
                function_names[call_id] = call["function"]["name"]
                pending_ids.append(call_id)
        elif message["role"] in ("tool", "function", "ipython") and pending_ids:
            call_id = str(message.get("tool_call_id"))
            if call_id not in pending_ids:
                call_id = pending_ids[0]
            pending_ids.remove(call_id)
            message["tool_call_id"] = call_id
            message.setdefault("name", function_names[call_id])
