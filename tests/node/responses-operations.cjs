// Checks each Responses operation of the official SDK. See tests/responses_clients/operations.rs.

const assert = require("node:assert/strict");
const { json } = require("node:stream/consumers");
const { setTimeout: sleep } = require("node:timers/promises");
const { NotFoundError } = require("openai");
const { createClient } = require("./responses-scenario.cjs");

function buildRequest({ model, prompt }, options) {
  return { model, input: prompt, ...options };
}

function assertCompleted(response, call) {
  assert.equal(response.status, "completed");
  assert.equal(response.output.at(-1).content[0].text, call.expected_text);
}

/** Omits heartbeats, which repeat the previous `sequence_number`. */
async function collectEvents(stream) {
  const events = await Array.fromAsync(stream);
  return events.filter((event, index) => event.sequence_number !== events[index - 1]?.sequence_number);
}

function joinDeltas(events) {
  return events.map((event) => (event.type === "response.output_text.delta" ? event.delta : "")).join("");
}

async function checkCreate(client, call) {
  for (const background of [false, true]) {
    let response = await client.responses.create(buildRequest(call, { background }));
    assert.equal(response.status, background ? "queued" : "completed");
    while (["queued", "in_progress"].includes(response.status)) {
      await sleep(100);
      response = await client.responses.retrieve(response.id);
    }
    assertCompleted(response, call);
    assert.equal(response.output_text, call.expected_text);

    const stream = await client.responses.create(buildRequest(call, { background, stream: true }));
    const events = await collectEvents(stream);
    assert.equal(events[0].type, "response.created");
    events.forEach((event, index) => assert.equal(event.sequence_number, index));
    assert.equal(joinDeltas(events), call.expected_text);
    assertCompleted(events.at(-1).response, call);
    const retrieved = await client.responses.retrieve(events[0].response.id);
    assert.deepEqual(retrieved.output, events.at(-1).response.output);
  }
}

async function checkStreamHelper(client, call) {
  for (const background of [false, true]) {
    const stream = client.responses.stream(buildRequest(call, { background }));
    assert.equal(joinDeltas(await collectEvents(stream)), call.expected_text);
    assertCompleted(await stream.finalResponse(), call);
  }
}

async function checkResume(client, call) {
  const events = [];
  for await (const event of await client.responses.create(buildRequest(call, { background: true, stream: true }))) {
    events.push(event);
    if (event.type === "response.output_text.delta") break;
  }
  const { id } = events[0].response;
  const cursor = { starting_after: events.at(-1).sequence_number };
  const remainingEvents = await collectEvents(await client.responses.retrieve(id, { ...cursor, stream: true }));
  assert.equal(joinDeltas([...events, ...remainingEvents]), call.expected_text);
  assertCompleted(remainingEvents.at(-1).response, call);
  const stream = client.responses.stream({ response_id: id, ...cursor });
  assert.equal(joinDeltas([...events, ...(await collectEvents(stream))]), call.expected_text);
  assertCompleted(await stream.finalResponse(), call);
}

/** Streams a response that was created without `stream`. */
async function checkReplay(client, call) {
  const { id } = await client.responses.create(buildRequest(call, { background: true }));
  const stream = client.responses.stream({ response_id: id });
  assert.equal(joinDeltas(await collectEvents(stream)), call.expected_text);
  assertCompleted(await stream.finalResponse(), call);
}

async function checkCancel(client, call) {
  const { id } = await client.responses.create(buildRequest(call, { input: "[[think:100]]", background: true }));
  assert.equal((await client.responses.cancel(id)).status, "cancelled");
  assert.equal((await client.responses.retrieve(id)).status, "cancelled");
}

async function checkDelete(client, call) {
  const { id } = await client.responses.create(buildRequest(call));
  await client.responses.delete(id);
  await assert.rejects(client.responses.retrieve(id), NotFoundError);
  await assert.rejects(client.responses.inputItems.list(id), NotFoundError);
}

async function checkInputItems(client, call) {
  const texts = ["a", "b", "c", "d", call.prompt];
  const input = texts.map((content) => ({ role: "user", content }));
  const { id } = await client.responses.create(buildRequest(call, { input }));
  for (const [options, expected] of [
    [{ order: "asc" }, texts],
    [{}, texts.toReversed()],
  ]) {
    const page = await client.responses.inputItems.list(id, { limit: 2, ...options });
    assert.deepEqual([page.data.length, page.has_more], [2, true]);
    assert.deepEqual(await Array.fromAsync(page, (item) => item.content[0].text), expected);
  }
}

async function checkCompact(client, call) {
  const { id } = await client.responses.create(buildRequest(call, { input: "first" }));
  const { object, output } = await client.responses.compact(
    buildRequest(call, { previous_response_id: id, input: "second" }),
  );
  assert.equal(object, "response.compaction");
  assert.deepEqual(
    output.map((item) => item.content?.[0].text ?? item.type),
    ["first", "second", "compaction"],
  );
  const input = [...output, { role: "user", content: call.prompt }];
  assertCompleted(await client.responses.create(buildRequest(call, { input })), call);
}

async function checkWebhook(client, call) {
  const response = await client.responses.create(buildRequest(call, { background: true }));
  const { body, headers } = await (await fetch(`${call.webhook_url}/${response.id}`)).json();
  const event = await client.webhooks.unwrap(body, headers, call.webhook_secret);
  assert.deepEqual([event.type, event.object, event.data.id], ["response.completed", "event", response.id]);
  assert.match(event.id, /^evt_/);
  assert.ok(event.created_at >= response.created_at);
  assertCompleted(await client.responses.retrieve(event.data.id), call);
}

const CHECKS = {
  create: checkCreate,
  stream_helper: checkStreamHelper,
  resume: checkResume,
  replay: checkReplay,
  cancel: checkCancel,
  delete: checkDelete,
  input_items: checkInputItems,
  compact: checkCompact,
  webhook: checkWebhook,
};

async function runChecks(call) {
  const client = createClient(call);
  await Promise.all(Object.values(CHECKS).map((check) => check(client, call)));
  return Object.keys(CHECKS);
}

json(process.stdin)
  .then((calls) => Promise.all(calls.map(runChecks)))
  .then((results) => console.log(JSON.stringify(results)));
