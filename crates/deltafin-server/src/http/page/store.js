// What the browser keeps: chats and images in IndexedDB, and drafts and settings in localStorage, whose
// writes are done by the time that a tab closes.
//
// A chat is { version, id, updated, settings, turns }. A turn is { id, text, images, answer }, with the
// ids of its images, and may have other versions (see versions.js).

const VERSION = 1;
const PREFIX = `deltafin.${VERSION}.`;

// Every chat by its id, as it was last read or written.
export const chats = new Map();

const listeners = [];
const otherTabs = new BroadcastChannel("deltafin");
let database;

export const onChange = (listener) => listeners.push(listener);

export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const recall = (name) => JSON.parse(localStorage.getItem(PREFIX + name));

export function remember(name, value) {
  if (value === null) localStorage.removeItem(PREFIX + name);
  else localStorage.setItem(PREFIX + name, JSON.stringify(value));
}

// Runs `work` on the two stores, and returns its request's result once all of it is written.
function transact(mode, work) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(["chats", "images"], mode);
    const request = work(transaction.objectStore("chats"), transaction.objectStore("images"));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export async function open() {
  database = await new Promise((resolve, reject) => {
    const request = indexedDB.open("deltafin", VERSION);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("chats", { keyPath: "id" });
      request.result.createObjectStore("images");
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  for (const chat of await transact("readonly", (all) => all.getAll())) chats.set(chat.id, chat);
  otherTabs.onmessage = async ({ data: id }) => changed(id, await transact("readonly", (all) => all.get(id)), true);
}

function changed(id, chat, isByOtherTab = false) {
  if (chat) chats.set(id, chat);
  else chats.delete(id);
  for (const listener of listeners) listener(id, isByOtherTab);
}

function withVersions(turns) {
  return turns.flatMap((turn) => [turn, ...[...(turn.earlier ?? []), ...(turn.later ?? [])].flatMap(withVersions)]);
}

// The name under which a turn's editor keeps what is typed.
export const editOf = (turnId) => `edit.${turnId}`;

// Deletes what was kept for the turns that are no longer there.
function forget(before, after, images) {
  const kept = new Set(after.flatMap((turn) => [turn.id, ...turn.images]));
  for (const turn of before.filter(({ id }) => !kept.has(id))) {
    remember(editOf(turn.id), null);
    for (const image of turn.images) if (!kept.has(image)) images.delete(image);
  }
}

// Lets `change` edit a chat as it is now, whatever other tabs have done. One without turns is deleted.
export async function update(id, change) {
  let chat;
  await transact("readwrite", (all, images) => {
    const request = all.get(id);
    request.onsuccess = () => {
      chat = request.result ?? { version: VERSION, id, turns: [] };
      const before = withVersions(chat.turns);
      change(chat);
      forget(before, withVersions(chat.turns), images);
      if (chat.turns.length) all.put(chat);
      else all.delete(id);
    };
    return request;
  });
  otherTabs.postMessage(id);
  changed(id, chat.turns.length ? chat : null);
}

// Images are `data:` URLs.
export const getImage = (id) => transact("readonly", (_, images) => images.get(id));
export const addImage = (url) => transact("readwrite", (_, images) => images.put(url, newId()));
export const deleteImage = (id) => transact("readwrite", (_, images) => images.delete(id));
