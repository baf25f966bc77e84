"""Assembly of a chat from the columns of a row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pplmeter.data.messages import Chat, deserialize_cell, parse_chat, parse_text
from pplmeter.data.tool_calls import link_tool_results, parse_tools
from pplmeter.errors import wrap_errors

# Columns that are part of a chat's prompt, and are read without being selected.
CHAT_COLUMNS = "system", "tools", "functions", "chat_template_kwargs"
ALPACA_COLUMNS = "instruction", "input", "history"


class Conversation(NamedTuple):
    """The assistant turns in `messages` are scored, and those in `context` are not."""

    context: Chat
    messages: Chat
    template_kwargs: dict[str, Any]  # for apply_chat_template, such as `tools`


def parse_conversation(cells: Mapping[str, Any], location: str) -> Conversation:
    """Return the chat in the `cells` of the row at `location`."""
    with wrap_errors(location.removesuffix(",")):
        cell, prompt_cell = cells["column"], cells.get("prompt_column")
        if "instruction" in cells:
            cell = convert_alpaca(cells, location)
        elif isinstance(prompt_cell, list) and isinstance(cell, str) and cell.strip():
            cell = {"role": "assistant", "content": cell}
        if not (messages := parse_chat(cell, location)):
            return Conversation([], [], {})
        context = parse_chat(prompt_cell, location)
        link_tool_results(context + messages)
        # As in LLaMA-Factory, a system message takes precedence over the column.
        has_system = (context + messages)[0]["role"] == "system"
        if not has_system and (system := parse_text(cells.get("system"), location)):
            context.insert(0, {"role": "system", "content": system})
        template_kwargs = dict(parse_nested_cell(cells.get("chat_template_kwargs")))
        if tools := parse_nested_cell(cells.get("tools") or cells.get("functions")):
            template_kwargs["tools"] = parse_tools(tools)
    return Conversation(context, messages, template_kwargs)


def parse_nested_cell(cell: Any) -> Any:
    """Return the list or dict in `cell`, which may be serialized, or () if empty."""
    is_serialized = isinstance(cell, str) and cell.strip()
    return (deserialize_cell(cell) if is_serialized else cell) or ()


def convert_alpaca(cells: Mapping[str, Any], location: str) -> Chat:
    """Return the messages of a row with `instruction`, `input`, `history`, `output`."""
    prompts = [parse_text(cells.get(key), location) for key in ("instruction", "input")]
    last_turn = "\n".join(filter(None, prompts)), cells["column"]
    if not parse_text(cells["column"], location).strip():
        return []
    return [
        {"role": role, "content": content}
        for turn in [*parse_nested_cell(cells.get("history")), last_turn]
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]
