// Runs concurrent calls with the official SDK. See tests/clients/sdk.rs for the input and output format.

const { json } = require("node:stream/consumers");
const { APIError, AzureOpenAI, OpenAI } = require("openai");

/** @typedef {{base: string, key: string, model: string, azure?: boolean, prompt?: string, stream?: boolean, timeout?: number, hops?: number}} Call */

/** @param {Call} call */
function createClient(call) {
  const options = { apiKey: call.key, ...(call.timeout && { timeout: call.timeout * 1000, maxRetries: 5 }) };
  // AzureOpenAI does not follow redirects; each redirect consumes one retry.
  return call.azure
    ? new AzureOpenAI({ endpoint: call.base, apiVersion: "2024-10-21", maxRetries: call.hops, ...options })
    : new OpenAI({ baseURL: `${call.base}/openai/v1`, ...options });
}

/** @param {Call} call */
async function runCall(call) {
  const client = createClient(call);
  let text = "";
  try {
    if (!call.prompt) return { models: (await client.models.list()).data.map((model) => model.id) };
    const request = { model: call.model, messages: [{ role: "user", content: call.prompt }] };
    if (!call.stream)
      return { text: (await client.chat.completions.create(request)).choices[0].message.content };
    for await (const chunk of await client.chat.completions.create({ ...request, stream: true })) {
      text += chunk.choices[0]?.delta?.content ?? "";
    }
    return { text };
  } catch (error) {
    if (!(error instanceof APIError)) throw error;
    return { text, raised: error.constructor.name, error: error.error };
  }
}

json(process.stdin)
  .then((calls) => Promise.all(calls.map(runCall)))
  .then((results) => console.log(JSON.stringify(results)));
