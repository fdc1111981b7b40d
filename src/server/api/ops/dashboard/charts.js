/* global createElement, formatCount, formatDuration, formatTime */
/* exported renderCharts */

/**
 * @typedef {Record<string, number>} Bucket
 * @typedef {{name: string, colorClass: string, getValue: (bucket: Bucket) => number}} Series
 * @typedef {{truncated: boolean, jobs_read: number, oldest_read: ?string}} Coverage
 * @typedef {{since: string, bucket_ms: number, buckets: Bucket[], coverage: Coverage}} Activity
 */

/** @type {(name: string, colorClass: string, field: string) => Series} */
const createTotalSeries = (name, colorClass, field) => ({
  name,
  colorClass,
  getValue: (bucket) => bucket[field],
});

/** @type {(name: string, colorClass: string, field: string) => Series} */
const createMeanSeries = (name, colorClass, field) => ({
  name,
  colorClass,
  getValue: (bucket) => bucket[field] / (bucket.succeeded + bucket.failed + bucket.canceled || 1),
});

/** @type {(activity: Activity) => HTMLElement[]} */
function renderCharts(activity) {
  const intervalLabel = `per ${formatDuration(activity.bucket_ms)}`;
  return [
    renderChart(activity, "Jobs", intervalLabel, formatCount, [
      createTotalSeries("Succeeded", "good", "succeeded"),
      createTotalSeries("Failed", "bad", "failed"),
      createTotalSeries("Canceled", "idle", "canceled"),
      createTotalSeries("Unfinished", "busy", "unfinished"),
    ]),
    renderChart(activity, "Model calls", intervalLabel, formatCount, [
      createTotalSeries("Succeeded", "good", "calls_answered"),
      createTotalSeries("Failed", "bad", "calls_failed"),
      createTotalSeries("Throttled", "warn", "calls_throttled"),
      createTotalSeries("Other", "idle", "calls_other"),
    ]),
    renderChart(activity, "Latency breakdown", "mean per job", formatDuration, [
      createMeanSeries("Model", "busy", "model_ms"),
      createMeanSeries("Queue", "queue", "queue_ms"),
      createMeanSeries("Quota and back-off", "warn", "held_ms"),
    ]),
  ];
}

/**
 * Stacked bars. Buckets older than `coverage.oldest_read` are hatched, to distinguish missing data from zero.
 * @type {(activity: Activity, title: string, unit: string, format: (value: number) => string, series: Series[]) => HTMLElement}
 */
function renderChart({ since, bucket_ms, buckets, coverage }, title, unit, format, series) {
  const maxTotal = Math.max(
    ...buckets.map((bucket) => series.reduce((sum, { getValue }) => sum + getValue(bucket), 0)),
  );
  const bars = buckets.map((bucket, index) => {
    const start = Date.parse(since) + index * bucket_ms;
    const isPartial = coverage.truncated && start < Date.parse(coverage.oldest_read);
    const nonzeroSeries = series.filter(({ getValue }) => getValue(bucket) > 0);
    const bar = createElement(isPartial ? "div.bar.partial" : "div.bar");
    for (const { colorClass, getValue } of nonzeroSeries) {
      bar.appendChild(createElement(`div.${colorClass}`)).style.height =
        `${(100 * getValue(bucket)) / maxTotal}%`;
    }
    const tooltipLines = nonzeroSeries.map(({ name, getValue }) => `${name}: ${format(getValue(bucket))}`);
    bar.title = [formatTime(start), ...tooltipLines, ...(isPartial ? ["Incomplete data"] : [])].join("\n");
    return bar;
  });
  const plot = createElement("div.plot", ...(maxTotal > 0 ? bars : [createElement("p.muted", "No data")]));
  Object.assign(plot, { role: "img", ariaLabel: `${title}, ${unit}: at most ${format(maxTotal)}` });
  return createElement(
    "article.card.chart",
    createElement("div.row", createElement("h2", title), createElement("span.muted", unit)),
    createElement(
      "div.legend.muted",
      ...series.map(({ name, colorClass }) => createElement(`span.key.${colorClass}`, name)),
    ),
    createElement("div.scale.muted", maxTotal > 0 ? format(maxTotal) : "\u00a0"),
    plot,
    createElement("div.row.muted", createElement("span", formatTime(since)), createElement("span", "now")),
  );
}
