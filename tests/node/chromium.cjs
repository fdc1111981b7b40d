// Launches the installed Chromium or Chrome, headless, with name resolution restricted to loopback.

const { existsSync } = require("node:fs");
const { delimiter, join } = require("node:path");
const { chromium } = require("playwright-core");

const EXECUTABLE_NAMES = ["chromium", "chromium-browser", "google-chrome"];

/** @returns {Promise<import("playwright-core").Browser>} */
function launchChromium() {
  const directories = (process.env.PATH ?? "").split(delimiter);
  const executablePath = EXECUTABLE_NAMES.flatMap((name) =>
    directories.map((directory) => join(directory, name)),
  ).find(existsSync);
  if (!executablePath)
    throw new Error(`no browser found on PATH; expected one of: ${EXECUTABLE_NAMES.join(", ")}`);
  return chromium.launch({
    executablePath,
    args: [
      "--no-proxy-server",
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
      "--disable-gpu",
    ],
  });
}

module.exports = { launchChromium };
