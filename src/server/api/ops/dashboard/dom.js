// mod.rs concatenates the scripts in this directory into one module.
/* exported createElement, getElement, formatCount, formatPlural, formatCompact, formatDuration, formatTime, formatIdentifier */

/**
 * All elements are created here. String children become text nodes, never markup, which prevents XSS.
 * @param {string} selector A tag name followed by class names: `div.card.bad`.
 * @param {...(Node | string | false | null | undefined)} children
 * @returns {HTMLElement}
 */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.filter(Boolean));
  return element;
}

/** @type {(id: string) => HTMLElement} */
const getElement = (id) => document.getElementById(id);

/** @type {(number: number) => string} */
const formatCount = new Intl.NumberFormat("en").format;

/** @type {(number: number) => string} */
const formatCompact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 })
  .format;

/** @type {(number: number, noun: string) => string} */
const formatPlural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @type {(ms: number) => string} */
function formatDuration(ms) {
  const units = [
    [3_600_000, "h"],
    [60_000, "min"],
    [1000, "s"],
  ];
  const [unitMs, unit] = units.find(([unitMs]) => ms >= unitMs) ?? [];
  return unitMs ? `${Number((ms / unitMs).toFixed(1))} ${unit}` : `${Math.round(ms)} ms`;
}

/**
 * Uses UTC to match Azure's logs. Includes the date unless `time` is today.
 * @type {(time: string | number) => string}
 */
function formatTime(time) {
  const [timestamp, now] = [new Date(time).toISOString(), new Date().toISOString()];
  return timestamp.slice(0, 10) === now.slice(0, 10)
    ? timestamp.slice(11, 19)
    : timestamp.slice(5, 16).replace("T", " ");
}

/** @type {(name: string) => string} */
const formatIdentifier = (name) => name.replaceAll("_", " ");
