// Reads each job's stream with a native EventSource from a cross-origin page.
// Node.js submits the jobs, as a backend would, after the browser has started.

const { once } = require("node:events");
const { createServer } = require("node:http");
const { json } = require("node:stream/consumers");
const { launchChromium } = require("./chromium.cjs");

/**
 * Runs in the page. Never calls `source.close()`: the server must stop the reconnection.
 * @param {string} url
 */
function readStream(url) {
  const result = { text: "", discarded: [], resumed_with_text: 0, ends: [] };
  const source = new EventSource(url);
  source.onopen = () => {
    if (result.text) result.resumed_with_text += 1;
  };
  source.onmessage = ({ data }) => (result.text += JSON.parse(data).choices[0]?.delta?.content ?? "");
  source.addEventListener("restart", () => {
    result.discarded.push(result.text);
    result.text = "";
  });
  source.addEventListener("done", ({ data }) => result.ends.push(JSON.parse(data).status));
  return new Promise((resolve) => {
    source.onerror = () => source.readyState === EventSource.CLOSED && resolve(result);
  });
}

async function main() {
  const { url, key, requests } = await json(process.stdin);
  const server = createServer((_, response) => response.end("<!doctype html>")).listen(0, "127.0.0.1");
  await once(server, "listening");
  const browser = await launchChromium();
  try {
    const page = await browser.newPage();
    await page.goto(`http://localhost:${server.address().port}/`);
    const submitAndRead = async (request) => {
      const response = await fetch(url, {
        method: "POST",
        headers: { "x-functions-key": key },
        body: JSON.stringify(request),
      });
      return page.evaluate(readStream, (await response.json()).stream_url);
    };
    console.log(JSON.stringify(await Promise.all(requests.map(submitAndRead))));
  } finally {
    await browser.close();
    server.close();
  }
}

main();
