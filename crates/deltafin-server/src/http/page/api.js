// Calls to the server, and the few helpers that both scripts use.

export const $ = (selector) => document.querySelector(selector);

// Strings among the children become text nodes, never markup.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    if (sessionStorage.apiKey) $("#login-hint").textContent = "That key was refused. Try again.";
    $("#login").onclose = () => {
      sessionStorage.apiKey = $("#key").value.replace(/[^!-~]/g, "");
      $("#key").value = "";
      asking = null;
      resolve();
    };
    $("#login").showModal();
  });
  return asking;
}

// Like `fetch`, but asks for the key when it is needed, and throws the server's errors.
export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.apiKey;
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error((await response.json()).error.message);
    if (key === sessionStorage.apiKey) await askForKey();
  }
}

// The lines of a body, as they arrive.
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop();
    yield* parts;
  }
}
