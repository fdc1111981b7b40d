// Shared code of the Responses scripts. See tests/responses_clients/scenario.rs for the input and output format.

const { json } = require("node:stream/consumers");

const WEATHER_PARAMETERS = { type: "object", properties: { city: { type: "string" } } };

function getWeather({ city }) {
  return `Sunny in ${city}`;
}

function createClient({ base_url: baseUrl, key: apiKey, options }) {
  const { AzureOpenAI, OpenAI } = require("openai");
  return options.azure
    ? new AzureOpenAI({ endpoint: baseUrl, apiKey, apiVersion: "2025-04-01-preview" })
    : new OpenAI({ baseURL: `${baseUrl}/openai/v1`, apiKey });
}

/** Runs the calls from stdin concurrently. `runCall` appends to the outcome's `text`. */
async function runCalls(runCall) {
  const getOutcome = async (call) => {
    const outcome = { text: "" };
    try {
      await runCall(call, outcome);
      return outcome;
    } catch (error) {
      return { ...outcome, raised: error.constructor.name, message: error.message ?? JSON.stringify(error) };
    }
  };
  const calls = await json(process.stdin);
  console.log(JSON.stringify(await Promise.all(calls.map(getOutcome))));
}

module.exports = { WEATHER_PARAMETERS, createClient, getWeather, runCalls };
