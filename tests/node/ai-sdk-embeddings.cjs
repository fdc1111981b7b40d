// Runs embeddings calls with the AI SDK. See tests/embeddings_clients.rs for the input and output format.

const { json } = require("node:stream/consumers");
const { createOpenAI } = require("@ai-sdk/openai");
const { embed, embedMany } = require("ai");

async function runCall({ base, key, request: { model, input, dimensions } }) {
  const options = {
    model: createOpenAI({ baseURL: `${base}/openai/v1`, apiKey: key }).embedding(model),
    providerOptions: { openai: { dimensions } },
    telemetry: { isEnabled: false },
  };
  return Array.isArray(input)
    ? (await embedMany({ ...options, values: input })).embeddings
    : [(await embed({ ...options, value: input })).embedding];
}

json(process.stdin)
  .then((calls) => Promise.all(calls.map(runCall)))
  .then((results) => console.log(JSON.stringify(results)));
