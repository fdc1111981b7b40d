// Fault injection controls. Served only by `outlast demo`.
/* global createElement, getElement, fetchJson, refreshState, showAlerts */

const FAULT_LABELS = {
  healthy: "Healthy",
  down: "Down",
  slow: "Slow",
  no_capacity: "No capacity",
  low_quota: "Low quota",
  wrong_key: "Wrong key",
};
const SAMPLE_INTERVAL_MS = 600;

/** @type {(error: Error) => void} */
const showDemoError = (error) => showAlerts([`Demo request failed: ${error.message}`]);

/** @type {(region: string, currentFault: ?string) => HTMLElement} */
function renderRegionControls(region, currentFault) {
  const buttons = Object.entries(FAULT_LABELS).map(([fault, label]) => {
    const button = createElement(fault === "healthy" ? "button.good" : "button.bad", label);
    const selectButton = () => buttons.forEach((sibling) => (sibling.ariaPressed = sibling === button));
    button.ariaPressed = fault === currentFault;
    button.addEventListener("click", () =>
      fetchJson(`regions/${region}/${fault}`, { method: "PUT" }).then(selectButton, showDemoError),
    );
    return button;
  });
  return Object.assign(createElement("div", createElement("b", region), ...buttons), {
    role: "group",
    ariaLabel: region,
  });
}

/** @type {(regions: Record<string, ?string>) => void} */
function showFaultControls(regions) {
  const sampleCheckbox = Object.assign(createElement("input"), { type: "checkbox", checked: true });
  const panel = createElement(
    "section.notice.busy",
    createElement(
      "div.row",
      createElement(
        "p",
        createElement("b", "These regions are simulated."),
        " Inject a fault to see how jobs respond.",
      ),
      createElement("label", sampleCheckbox, "Send sample jobs"),
    ),
    createElement(
      "div.grid",
      ...Object.entries(regions).map(([region, fault]) => renderRegionControls(region, fault)),
    ),
  );
  getElement("alerts").after(Object.assign(panel, { id: "fault-injection" }));
  setInterval(() => {
    if (!sampleCheckbox.checked || document.hidden) return;
    const messages = [{ role: "user", content: `Sample ${Math.random()}` }];
    // Ignore errors: the next refresh reports that the demo has stopped.
    fetchJson("../chat", { method: "POST", body: JSON.stringify({ messages }) }).catch(() => {});
  }, SAMPLE_INTERVAL_MS);
}

refreshState.intervalMs = 1000;
getElement("time-range").value = "2m";
fetchJson("regions").then(showFaultControls, showDemoError);
