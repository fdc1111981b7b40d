/* global createElement, getElement, formatCount, formatPlural, formatCompact, formatDuration, formatTime, formatIdentifier, renderCharts, renderJobList */

/** @typedef {Record<string, any>} Json Part of the response of `ops/overview`. */

const OPS_URL = `${location.origin}${location.pathname.replace(/\/+$/, "")}/`;
const FUNCTION_KEY = [...new URLSearchParams(location.search)].find(
  ([name]) => name.toLowerCase() === "code",
)?.[1];
const OVERALL_STATUSES = {
  ok: ["good", "No known issues"],
  degraded: ["warn", "Degraded"],
  down: ["bad", "Down"],
};
const HEALTH_COLOR_CLASSES = {
  healthy: "good",
  unknown: "idle",
  misconfigured: "bad",
  outage: "bad",
  regional_outage: "bad",
};

const refreshState = { intervalMs: 5000, timerId: 0, latestRequestId: 0 };

/** @type {(path: string, options?: RequestInit) => Promise<Json>} */
async function fetchJson(path, options = {}) {
  const headers = FUNCTION_KEY ? { "x-functions-key": FUNCTION_KEY } : {};
  const response = await fetch(OPS_URL + path, { headers, signal: AbortSignal.timeout(60_000), ...options });
  if (response.ok) return response.json();
  if (response.status === 401)
    throw new Error("the key was rejected (HTTP 401); add ?code=KEY to this page's URL");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `HTTP ${response.status}`);
}

/** @type {(name: string, value: string) => HTMLElement} */
const renderField = (name, value) =>
  createElement("div", createElement("dt", name), createElement("dd", value));

/** @type {(quota: Json) => HTMLElement} */
function renderQuotaMeter({ used_tpm, configured_tpm, reported_tpm }) {
  const limit = reported_tpm ?? configured_tpm;
  const reductionNote = limit < configured_tpm ? `, down from ${formatCompact(configured_tpm)}` : "";
  const usage = limit ? `${formatCompact(used_tpm)} of ${formatCompact(limit)}` : formatCompact(used_tpm);
  const utilization = limit ? used_tpm / limit : 0;
  const fill = createElement(utilization > 0.85 ? "div.warn" : "div.busy");
  fill.style.width = `${Math.min(100, 100 * utilization)}%`;
  const caption = [
    `Using ${usage} tokens per minute${reductionNote}`,
    limit ? `${Math.round(100 * utilization)}% of quota` : "quota unknown",
  ];
  return createElement(
    "div",
    createElement("div.caption.muted", ...caption.map((text) => createElement("span", text))),
    createElement("div.meter", fill),
  );
}

/** @type {(health: Json) => HTMLElement} */
function renderDeploymentCard(health) {
  const { recent, verdict } = health;
  const colorClass = HEALTH_COLOR_CLASSES[verdict] ?? "warn";
  const attributes = [
    health.model === "*" ? "any model" : health.model,
    health.region && `in ${health.region}`,
    `priority ${health.priority}`,
  ];
  const timestamps = [
    health.since && `Since ${formatTime(health.since)}.`,
    health.checked_at && `Last checked ${formatTime(health.checked_at)}.`,
  ];
  // Backticks in `next_step` delimit a command.
  const advice = health.next_step
    .split("`")
    .map((text, index) => (index % 2 ? createElement("code", text) : text));
  return createElement(
    `article.card.deployment.${colorClass}`,
    createElement(
      "div",
      createElement(
        "div.row",
        createElement("h2", health.deployment),
        createElement("span.pill", health.headline),
      ),
      createElement("p.muted", attributes.filter(Boolean).join(" · ")),
    ),
    health.cause && createElement("p", createElement("code", health.cause)),
    createElement(
      colorClass === "good" ? "p.muted" : "p",
      ...advice,
      " ",
      createElement("span.muted", timestamps.filter(Boolean).join(" ")),
    ),
    createElement(
      "dl",
      renderField("State", formatIdentifier(health.state)),
      renderField(
        "Successful calls, 5 min",
        recent.calls ? `${formatCount(recent.answered)} of ${formatCount(recent.calls)}` : "–",
      ),
      renderField(
        "Median first token",
        recent.median_first_token_ms === null ? "–" : formatDuration(recent.median_first_token_ms),
      ),
    ),
    renderQuotaMeter(health.quota),
  );
}

/** @type {(health: Json, activity: Json) => HTMLElement[]} */
function renderMetrics({ backlog, waiting }, { buckets }) {
  const sumField = (field) => buckets.reduce((total, bucket) => total + bucket[field], 0);
  const renderMetric = (name, value, note, colorClass = "") =>
    createElement(
      "dl",
      createElement("dt", name),
      createElement(`dd.${colorClass}`, value),
      createElement("dd.muted", note),
    );
  const terminalCount = sumField("succeeded") + sumField("failed") + sumField("canceled");
  const formatMean = (ms) => (terminalCount ? formatDuration(ms / terminalCount) : "–");
  const [topWaitReason] = Object.entries(waiting).sort((a, b) => b[1] - a[1]);
  return [
    renderMetric(
      "Backlog",
      formatCount(backlog.interactive),
      topWaitReason ? `waiting: ${formatIdentifier(topWaitReason[0])}` : "queued or running",
    ),
    renderMetric("Bulk backlog", formatCount(backlog.bulk), "queued or running"),
    renderMetric(
      "Jobs succeeded",
      formatCount(sumField("succeeded")),
      `of ${formatCount(terminalCount)} completed`,
    ),
    renderMetric(
      "Jobs failed",
      formatCount(sumField("failed")),
      `${formatPlural(sumField("calls_failed"), "call")} failed`,
      sumField("failed") ? "bad" : "",
    ),
    renderMetric(
      "Mean wait",
      formatMean(sumField("queue_ms") + sumField("held_ms")),
      "queue, quota, back-off",
    ),
    renderMetric("Mean model time", formatMean(sumField("model_ms")), "to the last token"),
  ];
}

/** @type {(activity: Json) => void} */
function showCoverage({ since, coverage }) {
  const jobCountText = formatPlural(coverage.jobs_read, "job");
  const backlogNote = coverage.front_jobs_read
    ? `, and ${formatCount(coverage.front_jobs_read)} at the queue head`
    : "";
  getElement("coverage").hidden = coverage.jobs_read === 0;
  getElement("coverage").className = coverage.truncated ? "notice warn" : "";
  getElement("coverage").textContent = coverage.truncated
    ? `Partial view: counts and charts cover only the newest ${jobCountText}, accepted since ${formatTime(coverage.oldest_read)}${backlogNote}. Backlog counts cover the whole app.`
    : `Totals and charts cover the ${jobCountText} accepted since ${formatTime(since)}, on all instances.`;
}

/** @type {(overview: Json) => void} */
function showOverview({ health, activity }) {
  showStatus(...OVERALL_STATUSES[health.status]);
  getElement("updated").textContent = `as of ${formatTime(health.at)} UTC`;
  const poisonAlert =
    health.backlog.poison &&
    `The host moved ${formatPlural(health.backlog.poison, "message")} to the poison queue. The next sweep recovers their jobs.`;
  const stalledAlerts = health.stalled.map(
    (priorityClass) =>
      `No worker is dequeuing ${priorityClass} jobs. Check that the ${priorityClass === "bulk" ? "bulk" : "worker"} function is enabled and has permission to read its queue.`,
  );
  showAlerts([...health.problems, ...stalledAlerts, poisonAlert].filter(Boolean));
  getElement("deployments").replaceChildren(...health.deployments.map(renderDeploymentCard));
  getElement("metrics").replaceChildren(...renderMetrics(health, activity));
  showCoverage(activity);
  getElement("charts").replaceChildren(...renderCharts(activity));
  // Pause list updates while a job is expanded, focused or pressed.
  getElement("paused").hidden = !getElement("jobs").querySelector("details[open], :focus-visible, :active");
  if (getElement("paused").hidden) {
    const showIssuesOnly = getElement("issues-only").checked;
    const jobs = showIssuesOnly ? activity.troubled_jobs : activity.jobs;
    const emptyMessage = showIssuesOnly
      ? "No jobs with issues in this time range."
      : "No jobs in this time range. Submit one to the chat route.";
    getElement("jobs").replaceChildren(
      ...(jobs.length ? renderJobList(jobs, health.at) : [createElement("p.muted", emptyMessage)]),
    );
  }
  getElement("footer").textContent =
    `Outlast ${health.version} · Times are UTC · Expand a job to see its calls and request IDs`;
  getElement("view").hidden = false;
  getElement("view").className = "";
}

/** @type {(colorClass: string, text: string) => void} */
function showStatus(colorClass, text) {
  getElement("status").className = `pill ${colorClass}`;
  if (getElement("status").textContent !== text) getElement("status").textContent = text;
  document.title = `${text} · Outlast`;
}

/**
 * Skips the DOM update if `messages` are unchanged, because screen readers announce every update.
 * @type {(messages: string[]) => void}
 */
function showAlerts(messages) {
  if (getElement("alerts").textContent === messages.join("")) return;
  getElement("alerts").replaceChildren(...messages.map((text) => createElement("p.notice.bad", text)));
}

/** @returns {Promise<void>} */
async function refreshOverview() {
  clearTimeout(refreshState.timerId);
  const [requestId, startedAt, since] = [
    ++refreshState.latestRequestId,
    performance.now(),
    getElement("time-range").value,
  ];
  getElement("report").href =
    `${OPS_URL}report?${new URLSearchParams({ since, format: "markdown", ...(FUNCTION_KEY && { code: FUNCTION_KEY }) })}`;
  try {
    const overview = await fetchJson(`overview?since=${since}`);
    if (requestId === refreshState.latestRequestId) showOverview(overview);
  } catch (error) {
    if (requestId !== refreshState.latestRequestId) return;
    showStatus("idle", "Disconnected");
    showAlerts([`Could not refresh: ${error.message}`]);
    getElement("view").className = "stale";
  }
  // Back off to 5 times the request duration (at most 60 s). Hidden tabs do not poll.
  if (requestId === refreshState.latestRequestId && !document.hidden) {
    refreshState.timerId = setTimeout(
      refreshOverview,
      Math.max(refreshState.intervalMs, Math.min(60_000, 5 * (performance.now() - startedAt))),
    );
  }
}

for (const control of [getElement("time-range"), getElement("issues-only")]) {
  control.addEventListener("change", () => {
    getElement("jobs")
      .querySelectorAll("details")
      .forEach((job) => (job.open = false));
    refreshOverview();
  });
}
document.addEventListener("visibilitychange", () => document.hidden || refreshOverview());
// Deferred, so that demo.js can first change the interval and time range.
queueMicrotask(refreshOverview);
