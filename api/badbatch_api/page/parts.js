// Holds the files of a job that is being put together, each with its role.
//
// A part is `{name, role}` and one of: `file`; `entries`, a folder's `{path, file}` to be zipped,
// with any `extras` that go too while they are `isSent`; or `id`, for a file of an earlier job.
// One that `mayBeBundle` is taken for it while there is no other.

import { NONE, holdsTensors, statedRole } from "./roles.js";
import { zipped } from "./zip.js";

export class Parts extends EventTarget {
  #standIn = null; // `{part, role}`, while the bundle is a file whose name states that other role

  /** `inherited` holds the `parts` of an earlier job. */
  constructor(inherited = []) {
    super();
    this.inherited = inherited;
    this.all = inherited.map((part) => ({ ...part }));
  }

  having = (role) => this.all.find((part) => part.role === role);

  /** The parts that have to be uploaded. */
  get toSend() {
    return this.all.filter((part) => part.id === undefined && part.role !== NONE);
  }

  /** The form's `role` texts, for the inherited files that were removed or given another role. */
  get roleTexts() {
    return this.inherited.flatMap(({ id, role: before }) => {
      const role = this.all.find((part) => part.id === id)?.role ?? NONE;
      return role === before ? [] : [["role", `${id}:${role}`]];
    });
  }

  /** A part takes the place and the role of one that has its name. */
  add(part) {
    const earlier = this.all.find(({ name }) => name === part.name);
    this.all = [...this.all.filter((each) => each !== earlier), part];
    if (earlier && earlier.role !== NONE) return this.assign(part, earlier.role);
    const { role, mayBeBundle } = part;
    const isBetter = mayBeBundle && (role ?? "bundle") === "bundle";
    if (isBetter && this.all.includes(this.#standIn?.part)) this.assign(this.#standIn.part, this.#standIn.role);
    if (!mayBeBundle || this.having("bundle")) return this.assign(part, role ?? NONE);
    this.assign(part, "bundle");
    if (!isBetter) this.#standIn = { part, role };
  }

  /** Only code may be several files, so any other role is taken from the part that had it. */
  assign(part, role) {
    const holder = role !== "code" && this.having(role);
    if (holder) holder.role = NONE;
    if ([part, holder].includes(this.#standIn?.part)) this.#standIn = null;
    part.role = role;
    this.#changed();
  }

  remove(...parts) {
    this.all = this.all.filter((part) => !parts.includes(part));
    this.#changed();
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

export function ofFile(file) {
  const { name } = file;
  return { name, role: statedRole(name), mayBeBundle: holdsTensors(name), file };
}

function filesOf({ name, file, entries, extras = [] }) {
  return file ? [{ path: name, file }] : [...entries, ...extras.filter(({ isSent }) => isSent)];
}

export const sizeOf = (part) => filesOf(part).reduce((sum, { file }) => sum + file.size, 0);

/** Resolves to the `File` that is uploaded for a part. */
export async function contentOf(part, signal) {
  return part.file ?? new File([await zipped(filesOf(part), signal)], part.name);
}

/** A browser refuses to send a file that has changed, and reports that as a network error. */
export async function requireUnchanged(parts) {
  for (const { path, file } of parts.flatMap(filesOf)) {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      const message = `${path} has changed since you chose it, or cannot be read.`;
      throw { message, remedy: "Add it again." };
    });
  }
}
