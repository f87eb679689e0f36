// What the planner chose for one model, and why.

import { bar, byId, element, setText, size, update } from "./dom.js";
import { sharedBytes } from "./models.js";

const MEMORY_PARTS = {
  weights: "weights",
  kv_cache: "KV cache",
  compute: "compute",
  projector: "projector",
  prompt_cache: "prompt cache",
  requests: "requests",
  other: "other",
};

/** As its flag takes it. */
function value(plan, name) {
  if (name === "cache_disk") return size(plan.cache_disk).replace(/[ ,]/g, "");
  if (name === "lora") return String(plan.adapters.length);
  if (name === "projector") return plan.projector?.path.split(/[\\/]/).at(-1) ?? "none";
  const chosen = name in MEMORY_PARTS ? size(plan.memory.host[name]).replace(/[ ,]/g, "") : plan[name];
  if (typeof chosen === "boolean") return chosen ? "on" : "off";
  if (Array.isArray(chosen)) return chosen.map((each) => each.toLocaleString("en")).join(",");
  return String(chosen ?? "");
}

function memoryBar(title, pool) {
  const parts = Object.entries(MEMORY_PARTS).map(([name, label]) => [name, label, pool[name]]);
  return bar(title, parts, pool.budget, size);
}

/** Beside other models, only its own part: that is its figure in the list of models. */
function ramView({ host, processes }, { models, memory }) {
  if (models.length === 1) return [memoryBar("RAM", host)];
  const own = memoryBar("Its own RAM", { ...host, requests: 0, other: host.other - processes });
  const pool = memory.find(({ name }) => name === host.name);
  const shared = pool ? sharedBytes(pool, models) : host.requests + processes;
  return [own, element("p", "quiet small", `The models share ${size(shared)} more, for requests and the server's processes.`)];
}

export function showPlan(plan, stats) {
  setText(byId("summary"), plan.model_summary);
  const devices = plan.memory.devices.map((pool) => memoryBar(pool.name, pool));
  update(byId("memory"), [...ramView(plan.memory, stats), ...devices]);
  const rows = Object.entries(plan.reasons).map(([name, reason]) => {
    const cells = [stats.flags[name] ?? name.replaceAll("_", " "), value(plan, name), reason];
    return element("tr", "", ...cells.map((text) => element("td", "", text)));
  });
  update(byId("reasons"), rows);
  update(byId("notes"), plan.notes.map((note) => element("li", "", note)));
}
