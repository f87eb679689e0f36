// Strings enter the page as text nodes only, so nothing that a model or its file says becomes markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 20 ? 1 : 0 });

/** A stacked bar with its legend. `parts` are [class, label, amount]; `text` words an amount. */
export function bar(title, parts, whole, text) {
  const total = parts.reduce((sum, [, , amount]) => sum + amount, 0);
  const track = element("div", "bar");
  const legend = element("ul", "legend small");
  for (const [name, label, amount] of parts.filter(([, , amount]) => amount)) {
    const part = element("span", name);
    part.style.width = `${(100 * amount) / Math.max(whole, total)}%`;
    track.append(part);
    legend.append(element("li", "", element("i", name), `${label} ${text(amount)}`));
  }
  const heading = element("h3", "", title, element("span", "quiet", `${text(total)} of ${text(whole)}`));
  return element("div", "", heading, track, legend);
}
