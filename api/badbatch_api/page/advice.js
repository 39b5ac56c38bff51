// Rewords the command's flags and the API's parts as the controls of this page.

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
  [/`--state`/g, "the weights"],
  [/`--(\w+)`/g, "the $1"],
  [/`state` (?:file|part)/g, "weights file"],
  [/`(bundle|code|model|log)` (?:file|part)/g, "$1 file"],
  [/, or send a file: -F \S+/g, ", or add the model as a file."],
  [/^As text, `model`/g, "The model factory"],
  [/^`model_kwargs`/g, "The factory's arguments"],
];

export const inPageTerms = (text = "") =>
  TERMS.reduce((result, [flag, words]) => result.replace(flag, words), text);
