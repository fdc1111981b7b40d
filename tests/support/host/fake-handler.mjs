// A handler for the host emulator's tests. The x-action header or the message text selects its behavior.
import { createServer } from "node:http";
import process from "node:process";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const writeLine = (line) => process.stdout.write(`${line}\n`);
const JSON_HEADERS = { "content-type": "application/json" };

async function handleHttpRequest(request, response, body) {
  const action = request.headers["x-action"];
  writeLine(`started ${action}`);
  response.on("close", () => writeLine(`${response.writableFinished ? "finished" : "aborted"} ${action}`));
  if (action?.startsWith("exit ")) process.exit(Number(action.slice(5)));
  if (action === "hang") return;
  if (action === "log") writeLine(`${"line\n".repeat(500)}last line`);
  if (action === "stall") return response.write("first");
  if (action === "slow") {
    response.write("first ");
    await sleep(500);
    return response.end("second");
  }
  const { url, headers } = request;
  response.writeHead(200, JSON_HEADERS).end(JSON.stringify({ url, headers, body, env: process.env }));
}

function handleTrigger(response, body) {
  writeLine(`envelope ${body}`);
  if (body.includes("do-hang")) return;
  if (body.includes("do-fail")) return response.writeHead(500).end();
  if (body.includes("do-empty")) return response.writeHead(204).end();
  if (body.includes("do-text")) return response.writeHead(200, { "content-type": "text/plain" }).end("{}");
  response.writeHead(200, JSON_HEADERS).end("{}");
}

createServer(async (request, response) => {
  const body = await text(request);
  if (request.url === "/") response.writeHead(404).end();
  else if (request.url.toLowerCase().startsWith("/api/")) await handleHttpRequest(request, response, body);
  else handleTrigger(response, body);
}).listen(Number(process.env.FUNCTIONS_CUSTOMHANDLER_PORT), "127.0.0.1");
process.stderr.write("listening\n");
