"""Runs a tool loop with pydantic-ai. See tests/responses_clients/scenario.rs."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from responses_scenario import Call, Outcome, create_client, get_weather, run_calls


async def run_call(call: Call, outcome: Outcome) -> None:
    if call["options"].get("default_http_client"):
        provider = OpenAIProvider(
            base_url=call["base_url"] + "/openai/v1", api_key=call["key"]
        )
    else:
        provider = OpenAIProvider(openai_client=create_client(call))
    model = OpenAIResponsesModel(call["model"], provider=provider)
    agent = Agent(model, tools=[get_weather])
    if not call["stream"]:
        outcome["text"] = (await agent.run(call["prompt"])).output
        return
    async with agent.run_stream(call["prompt"]) as result:
        async for delta in result.stream_text(delta=True, debounce_by=None):
            outcome["text"] += delta


Agent.instrument_all(False)
run_calls(run_call)
