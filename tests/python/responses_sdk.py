"""Runs a tool loop with the official SDK. See tests/responses_clients/scenario.rs."""

import json
from typing import Any

from openai.types.responses import Response
from responses_scenario import Call, Outcome, create_client, get_weather, run_calls

from openai import AsyncOpenAI

TOOL = {
    "type": "function",
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


async def run_turn(
    client: AsyncOpenAI, request: dict[str, Any], call: Call, outcome: Outcome
) -> Response:
    if not call["stream"]:
        response = await client.responses.create(**request)
        outcome["text"] += response.output_text
        return response
    if call["options"].get("stream_helper"):
        manager = client.responses.stream(**request)
    else:
        manager = await client.responses.create(**request, stream=True)
    async with manager as stream:
        async for event in stream:
            if event.type == "response.output_text.delta":
                outcome["text"] += event.delta
    return event.response


async def run_call(call: Call, outcome: Outcome) -> None:
    client, is_stored = create_client(call), call["options"].get("store", True)
    request = {
        "model": call["model"],
        "input": [{"role": "user", "content": call["prompt"]}],
        "tools": [TOOL],
        "store": is_stored,
        "background": call["options"].get("background", False),
        "include": [] if is_stored else ["reasoning.encrypted_content"],
    }
    while True:
        response = await run_turn(client, request, call, outcome)
        tool_outputs = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": get_weather(**json.loads(item.arguments)),
            }
            for item in response.output
            if item.type == "function_call"
        ]
        if not tool_outputs:
            return
        if is_stored:
            request |= {"previous_response_id": response.id, "input": tool_outputs}
        else:
            request["input"] += response.output + tool_outputs


run_calls(run_call)
