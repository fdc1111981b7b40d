"""Runs a tool loop with LangChain. See tests/responses_clients/scenario.rs."""

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context
from responses_scenario import Call, Outcome, get_weather, run_calls


async def run_call(call: Call, outcome: Outcome) -> None:
    weather_tool = tool(get_weather)
    model = ChatOpenAI(
        model=call["model"],
        base_url=call["base_url"] + "/openai/v1",
        api_key=call["key"],
        use_responses_api=True,
        **call["options"],
    ).bind_tools([weather_tool])
    messages = [HumanMessage(call["prompt"])]
    while True:
        if call["stream"]:
            message = None
            async for chunk in model.astream(messages):
                outcome["text"] += chunk.text
                message = chunk if message is None else message + chunk
        else:
            message = await model.ainvoke(messages)
            outcome["text"] += message.text
        if not message.tool_calls:
            return
        messages += [message, *map(weather_tool.invoke, message.tool_calls)]


with tracing_context(enabled=False):
    run_calls(run_call)
