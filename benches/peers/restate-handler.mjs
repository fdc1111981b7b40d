// A minimal durable model call on Restate: one handler with one step.
import { createServer } from "node:http2";
import { createRequire } from "node:module";

const restate = createRequire(import.meta.url)("@restatedev/restate-sdk");
const { PORT, MODEL_URL, MODEL_KEY } = process.env;

/**
 * @param {object} request
 * @returns {Promise<object>}
 */
async function callModel(request) {
  const response = await fetch(MODEL_URL, {
    method: "POST",
    headers: { "content-type": "application/json", authorization: `Bearer ${MODEL_KEY}` },
    body: JSON.stringify(request),
  });
  if (!response.ok) throw new Error(`the model returned HTTP ${response.status}`);
  return response.json();
}

const chat = restate.service({
  name: "chat",
  handlers: { complete: (context, request) => context.run("model", () => callModel(request)) },
});
createServer(restate.createEndpointHandler({ services: [chat] })).listen(Number(PORT), "127.0.0.1");
