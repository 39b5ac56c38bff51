// Rewords the flags in the engine's advice as the controls of this page.

const TERMS = [
  [/ \(the part `code`[^)]*\)/g, ""],
  [/(?:with|as in) `--code ([^`]+)`/g, "as the code file $1"],
  [/(?:with|as) `--code`/g, "as code"],
  [/with `--log`/g, "as an error log"],
  [/`--code (\S+) --model ([^`]+)`/g, "$1 as code, and $2 as the model factory under More options"],
  [/`--model (\S+) --state ([^`]+)`/g, "the model factory under More options, and $2 as weights"],
  [/`--model package\.module:factory`/g, "the model factory under More options"],
  [/(?:with|as) `--model`/g, "as the model"],
  [/(?:with|as|to) `--state(?: [^`]+)?`/g, "as weights"],
  [/`--device (\w+)`/g, "the device $1, under More options"],
  [/`--axis`/g, "“Axes”, under More options"],
  [/`--(\w+)`/g, "the $1"],
];

export const inPageTerms = (text) =>
  TERMS.reduce((result, [flag, words]) => result.replace(flag, words), text);
