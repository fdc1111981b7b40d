// Runs a tool loop with the official SDK. See tests/responses_clients/scenario.rs.

const { WEATHER_PARAMETERS, createClient, getWeather, runCalls } = require("./responses-scenario.cjs");

async function runTurn(client, request, call, outcome) {
  if (!call.stream) {
    const response = await client.responses.create(request);
    outcome.text += response.output_text;
    return response;
  }
  if (call.options.stream_helper) {
    const stream = client.responses.stream(request);
    return stream.on("response.output_text.delta", ({ delta }) => (outcome.text += delta)).finalResponse();
  }
  let response;
  for await (const event of await client.responses.create({ ...request, stream: true })) {
    if (event.type === "response.output_text.delta") outcome.text += event.delta;
    response = event.response;
  }
  return response;
}

runCalls(async (call, outcome) => {
  const client = createClient(call);
  const { store = true, background = false } = call.options;
  const request = {
    model: call.model,
    input: [{ role: "user", content: call.prompt }],
    tools: [{ type: "function", name: "get_weather", parameters: WEATHER_PARAMETERS }],
    store,
    background,
    include: store ? [] : ["reasoning.encrypted_content"],
  };
  for (;;) {
    const response = await runTurn(client, request, call, outcome);
    const toolOutputs = response.output
      .filter((item) => item.type === "function_call")
      .map((item) => ({
        type: "function_call_output",
        call_id: item.call_id,
        output: getWeather(JSON.parse(item.arguments)),
      }));
    if (toolOutputs.length === 0) return;
    if (store) Object.assign(request, { previous_response_id: response.id, input: toolOutputs });
    else request.input.push(...response.output, ...toolOutputs);
  }
});
