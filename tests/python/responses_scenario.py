"""Shared code of the Responses scripts. See tests/responses_clients/scenario.rs for the input and output format."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import openai

Call = dict[str, Any]
Outcome = dict[str, str]


def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    return f"Sunny in {city}"


def create_client(call: Call) -> openai.AsyncOpenAI:
    if call["options"].get("azure"):
        return openai.AsyncAzureOpenAI(
            azure_endpoint=call["base_url"],
            api_key=call["key"],
            api_version="2025-04-01-preview",
        )
    return openai.AsyncOpenAI(
        base_url=call["base_url"] + "/openai/v1", api_key=call["key"]
    )


def run_calls(run_call: Callable[[Call, Outcome], Awaitable[None]]) -> None:
    """Runs the calls from stdin concurrently. `run_call` appends to the outcome's `text`."""

    async def get_outcome(call: Call) -> Outcome:
        outcome = {"text": ""}
        try:
            await run_call(call, outcome)
        except Exception as error:  # noqa: BLE001 - each client has its own exception classes.
            outcome |= {"raised": type(error).__name__, "message": str(error)}
        return outcome

    async def gather_outcomes() -> list[Outcome]:
        return await asyncio.gather(*map(get_outcome, json.load(sys.stdin)))

    json.dump(asyncio.run(gather_outcomes()), sys.stdout)
