"""Runs a tool loop with the OpenAI Agents SDK. See tests/responses_clients/scenario.rs."""

from agents import (
    Agent,
    OpenAIProvider,
    RunConfig,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from responses_scenario import Call, Outcome, get_weather, run_calls


async def run_call(call: Call, outcome: Outcome) -> None:
    provider = OpenAIProvider(
        base_url=call["base_url"] + "/openai/v1", api_key=call["key"]
    )
    agent = Agent(name="test", model=call["model"], tools=[function_tool(get_weather)])
    options = {"run_config": RunConfig(model_provider=provider), **call["options"]}
    if not call["stream"]:
        result = await Runner.run(agent, call["prompt"], **options)
        outcome["text"] = result.final_output
        return
    result = Runner.run_streamed(agent, call["prompt"], **options)
    async for event in result.stream_events():
        if (
            event.type == "raw_response_event"
            and event.data.type == "response.output_text.delta"
        ):
            outcome["text"] += event.data.delta
    assert result.final_output == outcome["text"], result.final_output


set_tracing_disabled(True)
run_calls(run_call)
