const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  // Test scripts pass functions to the browser, so both sets of globals apply.
  { languageOptions: { globals: { ...globals.node, ...globals.browser } } },
  // The dashboard's scripts share one scope.
  { files: ["src/server/api/ops/dashboard/*.js"], languageOptions: { sourceType: "script" } },
];
