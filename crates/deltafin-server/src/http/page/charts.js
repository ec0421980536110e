// The last minute of `/metrics`.

import { $, call, element } from "./api.js";

const SECONDS = 60;
// At a token a second, the rate over one second would only jump between 0 and 2.
const SMOOTHING = 3;
const [WIDTH, HEIGHT, COLOURS] = [300, 80, 6];

const samples = [];

function parse(text) {
  const sample = { time: performance.now() / 1000, drives: [] };
  for (const [, name, labels, value] of text.matchAll(/^deltafin_(\w+)(\{.*\})? (\S+)$/gm)) {
    sample[name] = Number(value);
    if (name === "drive_read_bytes_total") {
      const path = labels.match(/path="(.*)"/)[1].replace(/\\(.)/g, "$1");
      sample.drives.push({ path, bytes: Number(value) });
    }
  }
  return sample;
}

// For each sample, how fast `count` was growing.
function rates(count) {
  return samples.map((sample, index) => {
    const earlier = samples[Math.max(0, index - SMOOTHING)];
    return (count(sample) - count(earlier)) / (sample.time - earlier.time) || 0;
  });
}

function shape(tag, className, points) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  node.setAttribute("class", className);
  node.setAttribute("points", points.join(" "));
  return node;
}

function draw(section, series, format, top = Math.max(...series.flat())) {
  const now = samples.at(-1).time;
  const x = (index) => WIDTH * (1 - (now - samples[index].time) / SECONDS);
  const shapes = series.flatMap((values, number) => {
    const points = values.map((value, index) => [x(index), HEIGHT * (1 - value / (top || 1))]);
    const colour = `colour${number % COLOURS}`;
    const area = [[x(0), HEIGHT], ...points, [WIDTH, HEIGHT]];
    return [shape("polygon", colour, area), shape("polyline", colour, points)];
  });
  const chart = $(`${section} svg`);
  chart.setAttribute("viewBox", `0 -2 ${WIDTH} ${HEIGHT + 4}`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.replaceChildren(...shapes);
  $(section).dataset.top = top > 0 ? format(top) : "";
  $(`${section} output`).textContent = format(series.reduce((sum, values) => sum + values.at(-1), 0));
}

function size(bytes) {
  const [unit, name] = bytes >= 1e9 ? [1e9, "GB"] : bytes >= 1e6 ? [1e6, "MB"] : [1e3, "kB"];
  return `${(bytes / unit).toFixed(1)} ${name}`;
}

const perSecond = (bytes) => `${size(bytes)}/s`;
const percent = (share) => (Number.isNaN(share) ? "–" : `${Math.round(share * 100)}%`);

function show(now) {
  draw("#speed", [rates((sample) => sample.generated_tokens_total)], (rate) => rate.toFixed(1));

  const reads = now.drives.map((_, number) => rates((sample) => sample.drives[number]?.bytes));
  draw("#drives", reads, perSecond);
  const legend = now.drives.map(({ path }, number) => {
    const name = element("span", "", path.split("/").slice(-2).join("/"));
    name.title = path;
    return element("li", `colour${number % COLOURS}`, name, perSecond(reads[number].at(-1)));
  });
  $("#drives ul").replaceChildren(...legend);

  const hits = rates((sample) => sample.expert_cache_hits_total);
  const misses = rates((sample) => sample.expert_cache_misses_total);
  const shares = hits.map((rate, index) => rate / (rate + misses[index]));
  draw("#hits", [shares.map((share) => share || 0)], percent, 1);
  $("#hits output").textContent = percent(shares.at(-1));

  const totals = {
    Requests: now.requests_total.toLocaleString(),
    "Tokens generated": now.generated_tokens_total.toLocaleString(),
    "Prompt tokens cached": percent(now.cached_tokens_total / now.prompt_tokens_total),
    "Drafts accepted": percent(now.drafts_accepted_total / now.drafts_proposed_total),
    "Prefix cache in memory": size(now.prefix_memory_bytes),
  };
  const row = ([name, value]) => [element("dt", "", name), element("dd", "", value)];
  $("#totals").replaceChildren(...Object.entries(totals).flatMap(row));

  const load = { reading: now.requests_prefilling, answering: now.requests_decoding, waiting: now.requests_waiting };
  const busy = Object.entries(load).filter(([, count]) => count).map(([name, count]) => `${count} ${name}`);
  setState(now.up ? busy.join(", ") || "Idle" : "Stopped", now.up ? "good" : "bad");
}

function setState(text, className) {
  Object.assign($("#state"), { textContent: text, className });
}

async function poll() {
  try {
    if (!samples.length) $("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
    const sample = parse(await (await call("metrics")).text());
    samples.push(sample);
    while (sample.time - samples[0].time > SECONDS) samples.shift();
    show(sample);
  } catch {
    // A server that comes back counts from zero.
    samples.length = 0;
    setState("Not reachable", "bad");
  }
  setTimeout(poll, 1000);
}

poll();
