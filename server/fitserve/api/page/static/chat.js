// A streaming chat with the chosen model.

import { byId, element, number } from "./dom.js";
import { Refusal, chatChunks } from "./server.js";

// The browser often shares its cores with the model, and drawing each token would slow both.
const DRAW_MS = 150;

let messages = [];
// Aborts the reply in progress, if there is one.
let running = null;

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

/** Applies a change, and follows the end of the chat unless the reader has scrolled away from it. */
function following(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function usageText(usage, waitedMs, wroteMs) {
  const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
  const speed = wroteMs ? ` at ${number((1000 * (usage.completion_tokens - 1)) / wroteMs)}/s` : "";
  return (
    `${number(usage.completion_tokens)} tokens${speed} · first after ${number(waitedMs)} ms · ` +
    `${number(cached)} of ${number(usage.prompt_tokens)} prompt tokens cached`
  );
}

async function stream(request, view) {
  const texts = { thinking: "", answer: "", footer: "" };
  const draw = () =>
    following(() => {
      for (const [name, text] of Object.entries(texts)) {
        if (text) view[name].append(text);
        texts[name] = "";
      }
    });
  const drawing = setInterval(draw, DRAW_MS);
  const sent = performance.now();
  let first, last;
  try {
    for await (const chunk of chatChunks(request, running.signal)) {
      const { content, reasoning_content: reasoning } = chunk.choices[0]?.delta ?? {};
      if (content || reasoning) {
        last = performance.now();
        first ??= last;
      }
      texts.thinking += reasoning ?? "";
      texts.answer += content ?? "";
      if (chunk.usage && first) texts.footer = usageText(chunk.usage, first - sent, last - first);
    }
  } finally {
    clearInterval(drawing);
    draw();
  }
}

async function send(model, text) {
  // Held here, since "New chat" replaces `messages` while a reply may be running.
  const chat = messages;
  const question = { role: "user", content: text };
  const view = {
    thinking: element("p", "thinking quiet"),
    answer: element("p", "answer"),
    footer: element("p", "quiet small"),
  };
  const turns = byId("turns");
  turns.append(element("div", "user", text), element("div", "assistant", ...Object.values(view)));
  turns.scrollTop = turns.scrollHeight;
  setRunning(new AbortController());
  try {
    await stream({ model, messages: [...chat, question] }, view);
  } catch (error) {
    const problem = error instanceof Refusal ? error.message : "The connection to the server was lost.";
    following(() => view.footer.append(running.signal.aborted ? "Stopped" : element("span", "error", problem)));
  }
  // A refused message is left out, or it would spoil every later one.
  if (view.answer.textContent) chat.push(question, { role: "assistant", content: view.answer.textContent });
  setRunning(null);
}

export function startChat(chosenModel) {
  const [form, box] = [byId("chat-form"), byId("message")];
  form.onsubmit = (event) => {
    event.preventDefault();
    if (running || !box.value.trim()) return;
    send(chosenModel(), box.value);
    box.value = "";
  };
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  byId("stop").onclick = () => running.abort();
  byId("clear").onclick = () => {
    running?.abort();
    messages = [];
    byId("turns").replaceChildren();
    box.focus();
  };
}
