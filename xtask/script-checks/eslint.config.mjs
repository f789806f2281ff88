import js from "@eslint/js";

/** @type {import("eslint").Linter.Config[]} */
export default [
  js.configs.recommended,
  {
    files: ["**/*.js"],
    languageOptions: { sourceType: "script" },
    // tsc knows the browser's names, and checks them.
    rules: { "no-undef": "off", eqeqeq: "error", "no-shadow": "error", "prefer-const": "error" },
  },
];
