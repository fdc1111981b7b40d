/* global createElement, formatDuration, formatTime, formatIdentifier */
/* exported renderJobList */

/**
 * @typedef {object} Call
 * @property {string} deployment
 * @property {string} outcome
 * @property {string} kind
 * @property {string} started_at
 * @property {?string} ended_at
 * @property {?number} http_status
 * @property {?string} code
 * @property {?string} request_id
 *
 * @typedef {object} Job
 * @property {string} id
 * @property {string} status
 * @property {string} class
 * @property {string} model
 * @property {?string} client
 * @property {?string} error
 * @property {?string} waiting
 * @property {boolean} degraded
 * @property {string} created_at
 * @property {?string} ended_at
 * @property {Record<string, number>} timing
 * @property {number} calls
 * @property {Call[]} attempts
 */

const JOB_COLOR_CLASSES = {
  succeeded: "good",
  failed: "bad",
  canceled: "idle",
  queued: "queue",
  running: "busy",
};
const CALL_COLOR_CLASSES = { answered: "good", throttled: "warn", failed: "bad", other: "idle" };

/** @type {(call: Call) => string} */
const getCallColorClass = (call) => (call.ended_at ? CALL_COLOR_CLASSES[call.kind] : "busy");

/** @type {(start: string, end: string) => number} */
const getElapsedMs = (start, end) => Math.max(0, Date.parse(end) - Date.parse(start));

/** @type {(jobs: Job[], now: string) => HTMLElement[]} */
function renderJobList(jobs, now) {
  const maxDurationMs = Math.max(1, ...jobs.map((job) => getElapsedMs(job.created_at, job.ended_at ?? now)));
  const headers = ["Accepted", "Status", "Model", "Calls", "Timeline", "Duration"].map((title) =>
    createElement("span", title),
  );
  return [
    createElement("div.column-headers.muted", ...headers),
    ...jobs.map((job) => renderJobRow(job, now, maxDurationMs)),
  ];
}

/** @type {(job: Job, now: string, maxDurationMs: number) => HTMLElement} */
function renderJobRow(job, now, maxDurationMs) {
  const durationMs = getElapsedMs(job.created_at, job.ended_at ?? now);
  const deployments = job.attempts
    .map((call) => call.deployment)
    .filter((name, index, names) => name !== names[index - 1]);
  const statusDetail = job.error ?? (job.waiting && `waiting: ${formatIdentifier(job.waiting)}`);
  const tags = [job.model, job.client, job.class === "bulk" && "bulk", job.degraded && "degraded"];
  const summary = createElement(
    "summary",
    createElement("span.muted", formatTime(job.created_at)),
    createElement(`span.key.${JOB_COLOR_CLASSES[job.status]}`, job.status),
    createElement("span.model", tags.filter(Boolean).join(" · ")),
    createElement(
      "span",
      (deployments.length > 3 ? ["…", ...deployments.slice(-2)] : deployments).join(" → "),
      statusDetail && createElement("span.muted", ` ${statusDetail}`),
    ),
    createElement("div.timeline", renderTimeline(job, now, durationMs, maxDurationMs)),
    createElement("span", formatDuration(durationMs)),
  );
  return createElement("details.job", summary, renderJobDetails(job, now));
}

/**
 * Draws the job's duration as a line, with a block for each call. All rows are scaled to `maxDurationMs`.
 * @type {(job: Job, now: string, durationMs: number, maxDurationMs: number) => HTMLElement}
 */
function renderTimeline(job, now, durationMs, maxDurationMs) {
  const track = createElement("div.track");
  track.style.width = `${(100 * durationMs) / maxDurationMs}%`;
  for (const call of job.attempts) {
    const block = track.appendChild(createElement(`div.${getCallColorClass(call)}`));
    block.style.left = `${(100 * getElapsedMs(job.created_at, call.started_at)) / (durationMs || 1)}%`;
    block.style.width = `${(100 * getElapsedMs(call.started_at, call.ended_at ?? now)) / (durationMs || 1)}%`;
    block.title = `${call.deployment}: ${formatIdentifier(call.outcome)}`;
  }
  return track;
}

/** @type {(job: Job, now: string) => HTMLElement} */
function renderJobDetails(job, now) {
  const calls = job.attempts.map((call) =>
    createElement(
      `p.key.${getCallColorClass(call)}`,
      `+${formatDuration(getElapsedMs(job.created_at, call.started_at))} `,
      createElement("b", `${call.deployment}: ${formatIdentifier(call.outcome)}`),
      ` after ${formatDuration(getElapsedMs(call.started_at, call.ended_at ?? now))}`,
      call.http_status && `, HTTP ${call.http_status}`,
      call.code && ` ${call.code}`,
      call.request_id &&
        createElement("span.muted", " · request id ", createElement("code", call.request_id)),
    ),
  );
  const omittedCount = job.calls - job.attempts.length;
  const timings = Object.entries(job.timing).map(
    ([name, ms]) => `${formatIdentifier(name.slice(0, -3))} ${formatDuration(ms)}`,
  );
  return createElement(
    "div.job-details",
    ...calls,
    omittedCount > 0 && createElement("p.muted", `${omittedCount} more calls are not listed.`),
    createElement("p.muted", "Job ", createElement("code", job.id), ` · ${timings.join(" · ")}`),
  );
}
