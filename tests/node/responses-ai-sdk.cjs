// Runs a tool loop with the AI SDK. See tests/responses_clients/scenario.rs.

const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, jsonSchema, stepCountIs, streamText, tool } = require("ai");
const { WEATHER_PARAMETERS, getWeather, runCalls } = require("./responses-scenario.cjs");

runCalls(async (call, outcome) => {
  const options = {
    model: createOpenAI({ baseURL: `${call.base_url}/openai/v1`, apiKey: call.key })(call.model),
    prompt: call.prompt,
    tools: { get_weather: tool({ inputSchema: jsonSchema(WEATHER_PARAMETERS), execute: getWeather }) },
    stopWhen: stepCountIs(5),
    providerOptions: { openai: call.options },
    telemetry: { isEnabled: false },
  };
  if (!call.stream) {
    outcome.text = (await generateText(options)).text;
    return;
  }
  // `streamText` reports a failure as an `error` part instead of throwing.
  for await (const part of streamText(options).fullStream) {
    if (part.type === "text-delta") outcome.text += part.text;
    if (part.type === "error") throw part.error;
  }
});
