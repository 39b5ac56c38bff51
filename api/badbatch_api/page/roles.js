// Tells from a file's name which role it has in a job. A name that does not say gets none.

import { DATA_FILES } from "./contract.js";

export const NONE = "none";
export const ROLES = {
  bundle: "bundle",
  code: "code, or a file that it opens",
  log: "error log",
  model: "model",
  state: "weights",
  [NONE]: "left out",
};

const TENSORS = /\.(pt|pth|pkl|pickle|dill|joblib|ckpt|bin|safetensors|np[yz])(\.(gz|bz2|xz))?$/i;
const TENSOR_NAMES = [
  ["bundle", /bundle|^(first-bad-step|minimal|batch|inputs?)\b/i],
  ["state", /state|weight|checkpoint|ckpt|epoch|best|\.(safetensors|bin)\b/i],
  ["model", /model|net(work)?\b/i],
];
const OTHER_NAMES = [
  ["log", /\.(log|out|err)$|(^|[^a-z])(logs?|(std)?(err|out)|errors?|output|trace(back)?|crash)([^a-z].*)?\.txt$/i],
  ["code", /\.(py|zip)$|^(vocab|merges).*\.txt$/i],
];

export const holdsTensors = (name) => TENSORS.test(name);
export const isDataFile = (name) => DATA_FILES.suffixes.some((suffix) => name.endsWith(suffix));

/** The role that a name states, if any. */
export function statedRole(name) {
  const names = holdsTensors(name) ? TENSOR_NAMES : OTHER_NAMES;
  const [role] = names.find(([, pattern]) => pattern.test(name)) ?? [];
  // Any other text may as well be a README.
  return role ?? (isDataFile(name) && !name.endsWith(".txt") ? "code" : undefined);
}
