// The open chat, the list of the others, and what their buttons do.

import * as answers from "./answers.js";
import { watch } from "./charts.js";
import * as composer from "./composer.js";
import { $, button, element, focusInput, notify, once, setChildren, setText } from "./dom.js";
import * as store from "./store.js";
import { TurnView, following, isSendKey, isWhole } from "./turn.js";
import { addVersion, deleteTurn, switchVersion } from "./versions.js";

// Stands for the chat that has no message yet.
const NEW = "new";
// Moonshot's, for another answer where a greedy one would only repeat itself.
const SAMPLED = { temperature: 1, topP: 0.95 };
const BUSY = "An answer is being written. Wait for it, or press Stop.";

let openId = NEW;
// By the id of a turn, and of a chat.
let views = new Map();
const entries = new Map();

const current = () => store.chats.get(openId);
const titleOf = ({ turns: [{ text }] }) => text.trim().slice(0, 100) || "An image";

function draw() {
  if (openId !== NEW && !current()) return leaveDeletedChat();
  const turns = current()?.turns ?? [];
  const [isBusy, thinks] = [answers.isRunning(current()), composer.settings().effort !== "none"];
  views = new Map(turns.map((turn) => [turn.id, views.get(turn.id) ?? new TurnView(turn, actions)]));
  following(() => {
    setChildren($("#turns"), Array.from(views.values(), (view) => view.node));
    turns.forEach((turn, index) => views.get(turn.id).show(turn, { isLast: index === turns.length - 1, isBusy, thinks }));
    setText($("#instructions"), composer.settings().system);
  });
  $("#send").ariaDisabled = String(isBusy);
  $("#stop").hidden = !isBusy;
  $("#download").hidden = !turns.length;
  // A button that hides or is disabled would leave the focus nowhere.
  if (document.activeElement.matches("[hidden], [hidden] *, :disabled")) focusInput();
  document.title = turns.length ? `${titleOf(current())} · Deltafin` : "Deltafin";
}

// Its draft is not lost with its last turn.
function leaveDeletedChat() {
  const drafts = [NEW, openId].map(composer.draftOf);
  const text = drafts.map((draft) => draft.text).filter(Boolean).join("\n\n");
  composer.setDraft(NEW, { text, images: drafts.flatMap((draft) => draft.images) });
  composer.setDraft(openId, { text: "", images: [] });
  open(NEW);
}

function listEntry(id) {
  const link = Object.assign(element("a", ""), { href: `#${id}`, onclick: () => showList(false) });
  const remove = button("×", once(() => deleteChat(id)));
  remove.ariaLabel = remove.title = "Delete this chat";
  return element("li", "", link, remove);
}

function drawList() {
  const chats = Array.from(store.chats.values()).sort((a, b) => b.updated - a.updated);
  const nodes = chats.map((chat) => {
    if (!entries.has(chat.id)) entries.set(chat.id, listEntry(chat.id));
    const entry = entries.get(chat.id);
    setText(entry.firstChild, titleOf(chat));
    entry.firstChild.title = new Date(chat.updated).toLocaleString();
    entry.ariaCurrent = chat.id === openId ? "page" : null;
    entry.classList.toggle("running", answers.isRunning(chat));
    return entry;
  });
  setChildren($("#chats"), nodes);
}

function showList(isShown) {
  document.body.classList.toggle("listing", isShown);
  $("#list").ariaExpanded = String(isShown);
}

function open(id) {
  openId = store.chats.has(id) ? id : NEW;
  history.replaceState(null, "", `#${openId}`);
  store.remember("open", openId);
  composer.showDraft(openId);
  composer.showSettings(current()?.settings);
  notify("");
  draw();
  drawList();
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
  focusInput();
}

async function deleteChat(id) {
  if (!confirm(`Delete “${titleOf(store.chats.get(id))}”? That cannot be undone.`)) return;
  composer.draftOf(id).images.forEach((image) => store.deleteImage(image));
  composer.setDraft(id, { text: "", images: [] });
  await store.update(id, (chat) => (chat.turns = []));
}

// The settings of the next answer, unless a control holds something that the server would refuse.
function nextSettings() {
  if (!$("#composer").checkValidity()) {
    $("#more").open = true;
    $("#composer").reportValidity();
    return null;
  }
  const settings = composer.settings();
  return settings.temperature > 0 ? { ...settings, seed: newSeed() } : settings;
}

const newSeed = () => crypto.getRandomValues(new Uint32Array(1))[0];

function newTurn({ text, images }, settings) {
  return { id: store.newId(), text, images, answer: answers.pending(settings) };
}

// Changes the open chat at one turn, unless an answer is being written. Returns whether it has.
async function atTurn(turnId, change) {
  let hasChanged = false;
  notify(answers.isRunning(current()) ? BUSY : "");
  await store.update(openId, (chat) => {
    const index = chat.turns.findIndex((turn) => turn.id === turnId);
    if (index < 0 || answers.isRunning(chat)) return;
    change(chat.turns, index);
    [chat.updated, hasChanged] = [Date.now(), true];
  });
  focusInput();
  return hasChanged;
}

// The same for a change that starts an answer.
function answerAt(turnId, change) {
  const settings = nextSettings();
  return settings && atTurn(turnId, (turns, index) => change(turns, index, settings));
}

function wouldRepeat(answer, settings) {
  const before = answer.end.settings;
  const isSame = ["system", "effort", "limit"].every((name) => before[name] === settings[name]);
  return isSame && settings.temperature === 0 && (isWhole(answer) || answer.end.stop === "max_new");
}

const actions = {
  edit: (id, message) =>
    answerAt(id, (turns, index, settings) => addVersion(turns, index, newTurn(message, settings))),
  regenerate: (id) =>
    answerAt(id, (turns, index, settings) => {
      const sampling = wouldRepeat(turns[index].answer, settings) && { ...SAMPLED, seed: newSeed() };
      addVersion(turns, index, newTurn(turns[index], { ...settings, ...sampling }));
    }),
  continue: (id) =>
    answerAt(id, (turns, index, settings) => {
      const { answer } = turns[index];
      // With the thinking turned off, what has been thought is closed and not thrown away.
      const closing = settings.effort === "none" && answer.reasoning && { effort: answer.end.settings.effort, budget: 0 };
      if (index === turns.length - 1) turns[index].answer = answers.pending({ ...settings, ...closing }, answer);
    }),
  delete: (id) => confirm("Delete this message and its answer? That cannot be undone.") && atTurn(id, deleteTurn),
  async switch(id, step) {
    const index = current().turns.findIndex((turn) => turn.id === id);
    await atTurn(id, (turns) => switchVersion(turns, index, step));
    const view = views.get(current().turns[index]?.id);
    (step < 0 ? view?.previous : view?.next)?.focus();
  },
  endThinking() {
    focusInput();
    const failed = () => notify("The server did not hear that. Press “Answer now” again once it is back.");
    answers.endThinking(current().turns.at(-1).answer.job).catch(failed);
  },
};

let isSending = false;

async function send() {
  const [from, message] = [openId, composer.draft()];
  focusInput();
  if (isSending || (!message.text.trim() && !message.images.length)) return;
  if (answers.isRunning(current())) return notify(BUSY);
  const settings = nextSettings();
  if (!settings) return;
  const [id, turn] = [from === NEW ? store.newId() : from, newTurn(message, settings)];
  isSending = true;
  notify("");
  // Without this, a browser that is short of room may delete the chats.
  navigator.storage?.persist();
  try {
    await store.update(id, (chat) => {
      if (chat.turns.length && answers.isRunning(chat)) return;
      Object.assign(chat, { settings: composer.settings(), updated: Date.now() }).turns.push(turn);
    });
  } finally {
    isSending = false;
  }
  if (store.chats.get(id).turns.at(-1).id !== turn.id) return;
  // What has been typed since is the start of the next message.
  const typed = composer.draftOf(from).text;
  composer.setDraft(from, { text: "", images: [] });
  composer.setDraft(id, { text: typed.startsWith(message.text) ? typed.slice(message.text.length) : typed, images: [] });
  if (openId === from) open(id);
}

function stop() {
  focusInput();
  notify("");
  answers.stop(current());
}

// The file is one that `deltafin --resume` opens.
async function download() {
  const toQuestion = (content, urls) => ({ content, images: urls.map((url) => ({ url })) });
  const [{ system, effort }, { turns }] = [composer.settings(), current()];
  const messages = await answers.messagesOf(system, turns, toQuestion);
  if (messages.at(-1).role === "user") messages.push({ role: "assistant", content: "" });
  if (!isWhole(turns.at(-1).answer)) messages.at(-1).unfinished = true;
  const text = JSON.stringify({ format: "deltafin-conversation", version: 3, reasoning_effort: effort || undefined, messages }, null, 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(element("a", ""), { href, download: "conversation.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

$("#composer").onsubmit = (event) => event.preventDefault();
$("#send").onclick = once(send);
$("#stop").onclick = once(stop);
$("#download").onclick = once(download);
$("#list").onclick = () => showList(!document.body.classList.contains("listing"));
$("#new").onclick = () => {
  showList(false);
  history.pushState(null, "", `#${NEW}`);
  open(NEW);
};
// Even the second click of a double click leaves the focus in the message box.
for (const selector of ["#send", "#stop"]) $(selector).onmousedown = (event) => event.preventDefault();

$("#input").onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  send();
};

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || event.isComposing || $("#login").open) return;
  if (document.body.classList.contains("listing")) showList(false);
  else stop();
});

for (const selector of ["#system", "#effort", "#temperature", "#limit"]) {
  $(selector).oninput = () => {
    const settings = composer.settings();
    store.remember("settings", settings);
    if (current()) store.update(openId, (chat) => (chat.settings = settings));
    else draw();
  };
}

addEventListener("hashchange", () => open(location.hash.slice(1)));

// The calls to the server handle their own failures, so what is left is the browser's storage.
function storageFailed(error) {
  notify(`This browser could not save the chat (${error?.name}). Delete old chats, free some disk space, or let this site store data.`);
}
addEventListener("unhandledrejection", ({ reason }) => reason instanceof DOMException && storageFailed(reason));
addEventListener("error", ({ error }) => error instanceof DOMException && storageFailed(error));

watch(composer.fitTo, draw);
await store.open();
store.onChange((id, isByOtherTab) => {
  const settings = id === openId && isByOtherTab && current()?.settings;
  if (settings && JSON.stringify(settings) !== JSON.stringify(composer.settings())) composer.showSettings(settings);
  answers.followAll(draw);
  draw();
  drawList();
});
answers.followAll(draw);
// What was typed while the page loaded is kept.
const typed = $("#input").value;
open(location.hash.slice(1) || store.recall("open"));
if (typed && !composer.draft().text) composer.setDraft(openId, { ...composer.draft(), text: typed });
