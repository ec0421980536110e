// One message and its answer on the screen.

import { live } from "./answers.js";
import { server } from "./api.js";
import { $, button, copyButton, duration, element, focusInput, isTouchScreen, once, setChildren, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { editOf, getImage, recall, remember } from "./store.js";
import { position } from "./versions.js";

const PHASES = { sending: "Sending", queued: "Waiting in the queue", thinking: "Thinking", answering: "Answering" };

const CUT_OFF =
  "The server cannot be reached. If it is still running, the answer goes on, and this page will pick it up. " +
  "If it has stopped, start it again with “deltafin serve”.";

const STOP_UNHEARD =
  "The server cannot be reached, so it may still be answering. This page stops it as soon as it can. " +
  "If it has stopped, start it again with “deltafin serve”.";

const STOPS = {
  max_new: "cut short by the limit on tokens",
  context_full: "cut short because the context is full",
};

// By the codes of the server's errors.
const PROBLEMS = {
  answer_not_found: () => "The server was restarted before this page had all of the answer. Continue goes on from here.",
  shutting_down: () => "The server was stopped during this answer. Once it is running, Continue goes on from here.",
  server_busy: () => "The server is busy with other requests. Press Continue in a moment.",
  context_length_exceeded: (message) => `${message} Edit or delete a message, or start a new chat.`,
  engine_failure: (message) => `${message} Once that is mended, press Continue.`,
};

function explain({ code, message }) {
  const plain = message.replace(/^messages\[\d+\]\.content\[\d+\]/, "an image in this chat");
  const sentence = `${plain[0].toUpperCase()}${plain.slice(1)}.`;
  return PROBLEMS[code]?.(sentence) ?? `${sentence} Edit the message or change the settings, and press Continue.`;
}

export const isWhole = ({ end }) => ["eos", "stop_string"].includes(end?.stop);

function factsOf({ stop, stats, isRemembered, error, settings }) {
  const facts = [];
  if (stop === null && !error) facts.push("Stopped");
  if (isRemembered) facts.push("Repeated from the server's memory of the same request");
  if (stats?.generated) {
    facts.push(`${stats.generated} tokens`);
    if (stats.generated > 1) facts.push(`${stats.decode_tok_s.toFixed(1)} a second`);
    facts.push(`first after ${stats.first_token_s < 60 ? `${stats.first_token_s.toFixed(1)} s` : duration(stats.first_token_s)}`);
    facts.push(`${stats.cached_tokens} of ${stats.prompt_tokens} prompt tokens cached`);
  }
  if (settings.temperature > 0 && !error) facts.push(`temperature ${settings.temperature}, seed ${settings.seed}`);
  if (STOPS[stop]) facts.push(STOPS[stop]);
  return facts.join(" · ");
}

function progressOf({ phase, progress, waited_s: waited, left_s: left }) {
  const facts = [PHASES[phase] ?? `Reading the prompt, ${Math.floor(progress * 100)}%`];
  if (waited !== undefined) facts.push(`${duration(waited)} so far`);
  if (phase === "prefill" && left) facts.push(`about ${duration(left)} left`);
  return facts.join(" · ");
}

// Keeps the end in view, unless the reader has scrolled away from it.
export function following(change) {
  const view = $("#scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function thumbnail(id) {
  const image = Object.assign(element("img", "thumbnail"), { alt: "An attached image" });
  getImage(id).then((url) => url && (image.src = url));
  return image;
}

// An image with a button that removes it, and tells `onRemove`.
export function attachment(id, onRemove) {
  const remove = button("×", once(() => {
    node.remove();
    onRemove(id);
  }));
  remove.ariaLabel = "Remove the image";
  const node = element("span", "", thumbnail(id), remove);
  return node;
}

export class TurnView {
  // `actions` has a function for each button, which takes the turn's id.
  constructor({ id, text, images }, actions) {
    const action = (label, name) => button(label, once(() => actions[name](id)));
    this.bubble = element("div", "user", ...images.map(thumbnail), element("div", "text", text));
    this.previous = button("‹", () => actions.switch(id, -1));
    this.previous.ariaLabel = "Earlier version";
    this.next = button("›", () => actions.switch(id, 1));
    this.next.ariaLabel = "Later version";
    this.position = element("span", "");
    this.versions = element("span", "versions", this.previous, this.position, this.next);
    this.edit = button("Edit", () => this.openEditor(id, { text, images }, actions));
    this.delete = action("Delete", "delete");
    this.tools = element("div", "tools", this.versions, copyButton(() => text), this.edit, this.delete);
    this.question = element("div", "question", this.bubble, this.tools);

    this.summary = element("summary", "");
    this.thought = element("div", "text");
    this.thinking = element("details", "", this.summary, this.thought);
    this.content = new Markdown(following);
    this.label = element("span", "");
    this.answerNow = action("Answer now", "endThinking");
    this.bar = element("progress", "");
    this.waiting = element("div", "waiting", this.label, this.answerNow, this.bar);
    this.problem = element("p", "error");
    this.facts = element("p", "facts");
    this.copy = copyButton(() => this.content.wanted);
    this.regenerate = action("Regenerate", "regenerate");
    this.continue = action("Continue", "continue");
    this.ending = element("div", "tools", this.copy, this.regenerate, this.continue, this.facts);
    const answer = element("div", "assistant", this.thinking, this.content.node, this.waiting, this.problem, this.ending);
    this.node = element("article", "", this.question, answer);
    if (recall(editOf(id))) this.openEditor(id, recall(editOf(id)), actions);
  }

  // Nothing can be changed while the chat `isBusy` with an answer. Unless it `thinks`, the model's format
  // has no place for earlier thinking.
  show(turn, { isLast, isBusy, thinks }) {
    const { job, end } = turn.answer;
    const report = job && live.get(job.id);
    const [reasoning, content] = ["reasoning", "content"].map((part) =>
      report?.[part].length > turn.answer[part].length ? report[part] : turn.answer[part],
    );
    const [version, versions] = position(turn);
    this.versions.hidden = versions === 1;
    setText(this.position, `${version} of ${versions}`);
    this.previous.disabled = isBusy || version === 1;
    this.next.disabled = isBusy || version === versions;
    this.edit.disabled = this.delete.disabled = this.regenerate.disabled = isBusy;

    this.thinking.hidden = !reasoning;
    setText(this.summary, `Thinking, ${reasoning.length.toLocaleString()} characters${thinks || job ? "" : "; not sent while thinking is off"}`);
    setText(this.thought, reasoning);
    this.content.show(content);

    const isCutOff = report && (report.isCutOff || (report.phase === "sending" && server.isDown));
    this.waiting.hidden = !report || isCutOff;
    if (report) setText(this.label, job.isStopping ? "Stopping" : progressOf(report));
    this.answerNow.hidden = report?.phase !== "thinking";
    this.bar.hidden = report?.phase !== "prefill";
    this.bar.value = report?.progress ?? 0;

    // The advice is about the end of the chat.
    const problem = end?.error && (isLast ? explain(end.error) : "This answer was not finished.");
    setText(this.problem, isCutOff ? (job.isStopping ? STOP_UNHEARD : CUT_OFF) : (problem ?? ""));
    this.ending.hidden = !end;
    this.copy.hidden = !content;
    this.regenerate.hidden = isLast && !content && !reasoning;
    this.continue.hidden = !isLast || isWhole(turn.answer);
    setText(this.facts, end ? factsOf(end) : "");
  }

  // What is typed there is kept until it is sent or cancelled.
  openEditor(id, { text, images }, actions) {
    const field = Object.assign(element("textarea", "", text), { ariaLabel: "Edit the message" });
    const message = () => ({ text: field.value, images });
    const keep = () => remember(editOf(id), message());
    const close = () => {
      remember(editOf(id), null);
      setChildren(this.question, [this.bubble, this.tools]);
      focusInput();
    };
    const submit = async () => (field.value.trim() || images.length) && (await actions.edit(id, message())) && close();
    const without = (image) => {
      images = images.filter((other) => other !== image);
      keep();
      field.focus();
    };
    const attached = element("div", "attached", ...images.map((image) => attachment(image, without)));
    const tools = element("div", "tools", button("Cancel", close), button("Send", once(submit), "primary"));
    const editor = element("div", "editor", attached, field, tools);
    field.oninput = keep;
    editor.onkeydown = (event) => {
      if (event.key === "Escape") close();
      else if (event.target === field && isSendKey(event)) submit();
      else return;
      event.preventDefault();
    };
    setChildren(this.question, [editor]);
    field.focus();
    field.setSelectionRange(text.length, text.length);
  }
}

// On a touch screen Enter starts a new line, since there is no Shift-Enter.
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouchScreen();
}
