// What the other scripts share. `runs` is what content.py describes.
// A run's text enters the page only as text nodes, never as HTML.
"use strict";

const runs = JSON.parse(document.getElementById("runs").textContent);
const severalRuns = runs.length > 1;
const isSupervised = (run) => run.settings.objective === "sft";

const COLOURS = ["#3b76e0", "#e8832a", "#1fa37a", "#c257b8", "#d9484d", "#8a7be6", "#a3892b", "#2aa7c4"];
const MISSING = "–";

const find = (selector) => document.querySelector(selector);
const unique = (items) => [...new Set(items)];
const colour = (index) => COLOURS[index % COLOURS.length];
const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (value) => `${number(100 * value)}%`;

function number(value) {
  if (value == null) return MISSING;
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  if (Math.abs(value) >= 1000) return whole(value);
  return String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 7200) return `${number(seconds / 60)} min`;
  return `${number(seconds / 3600)} h`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function dot(background) {
  const node = element("span", "dot");
  node.style.background = background;
  return node;
}

function runLabel(run) {
  return element("span", "label", dot(colour(runs.indexOf(run))), run.name);
}

function evaluationTitle({ graded, name, key }) {
  if (key.endsWith("/loss")) return `Loss on ${name}`;
  return `${graded ? "Accuracy" : "Mean reward"} on ${name}`;
}

// The item whose step is closest to `step`.
function nearest(items, step) {
  const distance = (item) => Math.abs(item.step - step);
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best));
}
