// Tests the dashboard in Chromium. Usage: dashboard.cjs demo URL | hosted URL KEY XSS_PAYLOAD

const assert = require("node:assert/strict");
const { launchChromium } = require("./chromium.cjs");

async function assertNoHorizontalOverflow(page) {
  await page.setViewportSize({ width: 360, height: 800 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
}

const scenarios = {
  async demo(page, url) {
    await page.goto(url);
    const eastCard = page.locator(".deployment", { has: page.getByRole("heading", { name: "east" }) });
    const clickFaultButton = (name) =>
      page.getByRole("group", { name: "east" }).getByRole("button", { name }).click();
    await clickFaultButton("Down");
    await eastCard.getByText("Regional outage").waitFor();
    await page.getByRole("status").getByText("Degraded").waitFor();
    await clickFaultButton("Healthy");
    await eastCard.getByText("Healthy").waitFor();

    await page.getByLabel("Only jobs with issues").check();
    await page.getByText("east → west").first().waitFor();
    assert.equal(await page.locator(".chart:has(.bar div)").count(), 3);
    await assertNoHorizontalOverflow(page);
  },

  async hosted(page, url, key, xssPayload) {
    const response = await page.goto(`${url}/?code=${encodeURIComponent(key)}`);
    assert.match(response.headers()["content-security-policy"], /^default-src 'none'; script-src 'sha256-/);
    await page.locator(".job summary").click();
    assert.equal((await page.locator(".job-details").innerText()).split(xssPayload).length - 1, 2);
    assert.ok((await page.locator(".deployment").innerText()).includes(xssPayload));
    assert.equal(await page.locator("img, #fault-injection").count(), 0);
    await assertNoHorizontalOverflow(page);

    const getBackground = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const lightBackground = await getBackground();
    await page.emulateMedia({ colorScheme: "dark" });
    assert.notEqual(await getBackground(), lightBackground);

    const [reportPage] = await Promise.all([
      page.context().waitForEvent("page"),
      page.getByText("Incident report").click(),
    ]);
    await reportPage.getByText("## Incidents").waitFor();
    await reportPage.close();

    // Simulate a gateway that injects the key header.
    await page.setExtraHTTPHeaders({ "x-functions-key": key });
    await page.goto(url);
    await page.locator(".job").waitFor();

    await page.setExtraHTTPHeaders({});
    await page.getByLabel("Time range").selectOption("1h");
    await page.getByRole("alert").getByText("the key was rejected").waitFor();
    assert.equal(await page.locator("#view.stale").count(), 1);
  },
};

async function main([scenario, url, ...scenarioArgs]) {
  const browser = await launchChromium();
  try {
    const page = await browser.newPage();
    page.setDefaultTimeout(90_000);
    const errors = [];
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("dialog", (dialog) => errors.push(`unexpected dialog: ${dialog.message()}`) && dialog.dismiss());
    page.on(
      "console",
      (message) => /Content Security Policy|Trusted/.test(message.text()) && errors.push(message.text()),
    );
    page.on(
      "request",
      (request) => request.url().startsWith(new URL(url).origin) || errors.push(request.url()),
    );
    await scenarios[scenario](page, url, ...scenarioArgs).finally(() => assert.deepEqual(errors, []));
  } finally {
    await browser.close();
  }
}

main(process.argv.slice(2));
