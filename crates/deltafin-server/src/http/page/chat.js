// The conversation.

import { $, call, element, lines } from "./api.js";

let messages = [];
let running = null;

// One answer on the page.
class Turn {
  message = { role: "assistant", content: "", reasoning_content: "" };
  began = performance.now();

  constructor() {
    this.label = element("span", "", "Sending");
    this.bar = element("progress", "");
    this.waiting = element("div", "waiting", this.label, this.bar);
    this.summary = element("summary", "", "Thinking");
    this.thought = element("div", "text");
    this.thinking = element("details", "", this.summary, this.thought);
    this.thinking.hidden = true;
    this.content = element("div", "text content");
    this.node = element("article", "assistant", this.waiting, this.thinking, this.content);
  }

  comment(text) {
    if (text === "queued") this.label.textContent = "Waiting in the queue";
    if (text.startsWith("prefill ")) {
      this.bar.value = Number(text.slice(8));
      this.label.textContent = `Reading the prompt, ${Math.floor(this.bar.value * 100)}%`;
    }
  }

  chunk({ choices: [choice], usage }) {
    this.usage ??= usage;
    this.finish ??= choice?.finish_reason;
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    if (!content && !reasoning) return;
    this.first ??= performance.now();
    this.waiting.remove();
    this.message.content += content;
    this.message.reasoning_content += reasoning;
    if (reasoning) {
      this.thinking.hidden = false;
      this.thought.append(reasoning);
      this.summary.textContent = `Thinking, ${this.message.reasoning_content.length} characters`;
    }
    if (content) this.showContent();
  }

  // Fenced code gets a box. Everything stays text, and only what has changed is replaced.
  showContent() {
    const parts = this.message.content.split(/^```.*\n?/m);
    parts.forEach((part, index) => {
      const node =
        this.content.children[index] ?? this.content.appendChild(element(index % 2 ? "pre" : "div", ""));
      const text = part.replace(/^\n+|\n+$/g, "");
      if (node.textContent !== text) node.textContent = text;
    });
  }

  end(note, className = "facts") {
    this.waiting.remove();
    this.node.append(element("p", className, note));
  }

  facts() {
    const { completion_tokens: tokens, prompt_tokens: prompt } = this.usage;
    const [first, now] = [this.first ?? performance.now(), performance.now()];
    const thought = this.usage.completion_tokens_details.reasoning_tokens;
    this.summary.textContent = `Thought for ${thought} tokens`;
    return [
      `${tokens} tokens`,
      tokens > 1 && now - first > 50 && `${(((tokens - 1) * 1000) / (now - first)).toFixed(1)} a second`,
      `first after ${((first - this.began) / 1000).toFixed(1)} s`,
      `${this.usage.prompt_tokens_details.cached_tokens} of ${prompt} prompt tokens cached`,
      this.finish === "length" && "cut short by the limit",
    ].filter(Boolean).join(" · ");
  }
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const view = $("#scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

async function answer(turn, conversation, signal) {
  const body = JSON.stringify({
    messages: conversation,
    stream: true,
    stream_options: { include_usage: true },
    reasoning_effort: $("#effort").value || undefined,
    temperature: Number($("#temperature").value),
    max_tokens: Number($("#limit").value) || undefined,
  });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  let done = false;
  for await (const line of lines(response)) {
    if (line === "data: [DONE]") done = true;
    else if (line.startsWith(": ")) turn.comment(line.slice(2));
    else if (line.startsWith("data: ")) {
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      following(() => turn.chunk(chunk));
    }
  }
  if (!done) throw new Error("the connection was lost");
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

$("#composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("#input").value;
  if (running || !text.trim()) return;
  const [history, question, turn] = [messages, { role: "user", content: text }, new Turn()];
  $("#input").value = "";
  $("#turns").append(element("article", "user text", text), turn.node);
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
  setRunning(new AbortController());
  try {
    await answer(turn, [...history, question], running.signal);
    following(() => turn.end(turn.facts()));
    history.push(question, turn.message);
  } catch (error) {
    if (running.signal.aborted) {
      turn.end("Stopped");
      history.push(question, turn.message);
    } else {
      following(() => turn.end(`No answer: ${error.message}`, "error"));
      $("#input").value ||= text;
    }
  }
  setRunning(null);
};

$("#input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};

$("#stop").onclick = () => running?.abort();

$("#new").onclick = () => {
  running?.abort();
  messages = [];
  $("#turns").replaceChildren();
  $("#input").focus();
};
