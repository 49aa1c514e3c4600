// A streamed chat with one of the served models.

import { authorization, events } from "./api.js";
import { byId, html, patch } from "./dom.js";
import { count, duration, shortModel, whole } from "./format.js";

const [turns, form, prompt, model, send, stop] = ["turns", "composer", "prompt", "model", "send", "stop"].map(byId);
let messages = [];
let running = null;
let available = false;

function updateButtons() {
  send.disabled = !available;
  send.hidden = running !== null;
  stop.hidden = running === null;
  turns.setAttribute("aria-busy", running !== null);
}

// Follows the end of the conversation, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

class Reply {
  content = new Text();
  #reasoning = new Text();
  #thoughts = html("details", { open: "", hidden: "" }, html("summary", {}, "Reasoning"), html("p", {}, this.#reasoning));
  #pending = { content: "", reasoning: "" };
  #frame = 0;
  element = html("div", { class: "turn assistant" }, this.#thoughts, html("p", { class: "content" }, this.content));

  // Tokens can come much faster than frames, so they are laid out once for each frame.
  add(delta) {
    this.#pending.content += delta.content ?? "";
    this.#pending.reasoning += delta.reasoning_content ?? "";
    this.#frame ||= requestAnimationFrame(() => following(() => this.#flush()));
  }

  end(note, error) {
    following(() => {
      this.#flush();
      if (error) this.element.append(html("p", { class: "error" }, error));
      this.element.append(html("p", { class: "hint" }, note));
    });
  }

  #flush() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.content.appendData(this.#pending.content);
    this.#reasoning.appendData(this.#pending.reasoning);
    this.#thoughts.hidden = this.#reasoning.length === 0;
    this.#pending = { content: "", reasoning: "" };
  }
}

async function refusal(response) {
  if (response.status === 401) return "The server needs a valid API key. Enter it under Keys.";
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server answered ${response.status}.`;
}

// Streams the answer to `request` into `reply`, and returns what there is to note about it.
async function stream(request, reply, signal) {
  const start = performance.now();
  const headers = { "Content-Type": "application/json", ...authorization("api") };
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await fetch("v1/chat/completions", { method: "POST", headers, body, signal });
  if (!response.ok) throw new Error(await refusal(response));
  let ttft, usage, finish;
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Error(chunk.error.message ?? "The stream failed.");
    const { delta = {}, finish_reason } = chunk.choices?.[0] ?? {};
    if (delta.content || delta.reasoning_content) ttft ??= performance.now() - start;
    reply.add(delta);
    usage = chunk.usage ?? usage;
    finish = finish_reason ?? finish;
  }
  const cached = usage?.prompt_tokens_details?.cached_tokens;
  return [
    usage && count(usage.completion_tokens, "token"),
    ttft && `first after ${duration(ttft)}`,
    cached && `${whole(cached)} of ${whole(usage.prompt_tokens)} cached`,
    finish === "length" && "cut off at the limit",
  ];
}

async function ask(text) {
  const conversation = messages;
  const question = { role: "user", content: text };
  const request = { model: model.value, messages: [...conversation, question], max_tokens: byId("max-tokens").valueAsNumber || undefined };
  const reply = new Reply();
  turns.append(html("div", { class: "turn user" }, html("p", {}, text)), reply.element);
  turns.scrollTop = turns.scrollHeight;
  running = new AbortController();
  updateButtons();
  let notes = [];
  let failure = null;
  try {
    notes = await stream(request, reply, running.signal);
  } catch (error) {
    if (running.signal.aborted) notes = ["stopped"];
    else failure = error instanceof TypeError ? "The connection to the server failed." : error.message;
    running.abort();
  }
  reply.end([request.model, ...notes].filter(Boolean).join(" · "), failure);
  // A turn that failed stays out of the conversation, and its prompt is offered again.
  if (failure) prompt.value ||= text;
  else conversation.push(question, { role: "assistant", content: reply.content.data });
  if (document.activeElement === stop) prompt.focus();
  running = null;
  updateButtons();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = prompt.value;
  if (running || !available || !text.trim()) return;
  prompt.value = "";
  prompt.focus();
  ask(text);
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
byId("chat").addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
stop.addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  turns.replaceChildren();
  prompt.focus();
});

// `reason` stands in the choice of models if there are none.
export function showModels(ids, reason) {
  available = ids.length > 0;
  const chosen = model.value;
  const shortName = (id) => (ids.filter((other) => shortModel(other) === shortModel(id)).length > 1 ? id : shortModel(id));
  patch(model, available ? ids.map((id) => html("option", { value: id, "data-key": id, title: id }, shortName(id))) : html("option", { value: "" }, reason));
  if (ids.includes(chosen) && model.value !== chosen) model.value = chosen;
  model.disabled = !available;
  updateButtons();
}
