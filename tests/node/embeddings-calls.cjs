// Runs embeddings calls with the official SDK. See tests/embeddings_clients.rs for the input and output format.

const assert = require("node:assert/strict");
const { json } = require("node:stream/consumers");
const { AzureOpenAI, OpenAI } = require("openai");

async function runCall({ base, key, azure, request }) {
  const client = azure
    ? new AzureOpenAI({ endpoint: base, apiKey: key, apiVersion: "2024-10-21" })
    : new OpenAI({ baseURL: `${base}/openai/v1`, apiKey: key });
  const { data } = await client.embeddings.create(request);
  data.forEach((item, index) => assert.equal(item.index, index));
  return data.map((item) => item.embedding);
}

json(process.stdin)
  .then((calls) => Promise.all(calls.map(runCall)))
  .then((results) => console.log(JSON.stringify(results)));
