// The browser of responses. The selection lives in the address, as in #step=3&filter=wrong, and both the controls and
// the list are drawn from there. So they agree after Back and after a reload, and a link keeps the selection.

const addressed = () => new URLSearchParams(location.hash.slice(1));
const sourceName = (sample) => (sample.set === null ? "training" : `evaluation on ${sample.set}`);

// Sets a menu to `wanted` if it has that value, or else to its first. Returns the value.
function choose(menu, wanted) {
  menu.value = wanted;
  if (menu.selectedIndex < 0) menu.selectedIndex = 0;
  return menu.value;
}

function fillMenu(menu, values) {
  menu.replaceChildren(...values.map((value) => new Option(value, value)));
}

// Sets every control from the address, and returns what they select.
function restoreControls() {
  const wanted = addressed();
  choose(find("#run"), wanted.get("run"));
  const run = runs[find("#run").selectedIndex];

  const sources = unique(run.samples.map(sourceName));
  fillMenu(find("#source"), sources);
  find("#source").parentElement.hidden = sources.length < 2;
  const source = choose(find("#source"), wanted.get("source"));

  // As a run grows, the page holds other steps. The nearest one stands in for a step that has gone.
  const samples = run.samples.filter((sample) => sourceName(sample) === source);
  const step = parseInt(wanted.get("step"));
  const sample = samples.length && step >= 0 ? nearest(samples, step) : samples.at(-1);
  fillMenu(find("#step"), samples.map((each) => each.step));
  choose(find("#step"), sample?.step);

  const filter = choose(find("#filter"), wanted.get("filter"));
  find("#search").value = wanted.get("search") ?? "";
  return { run, sample, filter, query: find("#search").value.toLowerCase() };
}

function recordControl({ target: control }) {
  const selection = addressed();
  if (selection.get(control.id) === control.value) return;
  selection.set(control.id, control.value);
  // Typing does not add a history entry for each letter.
  if (control.id === "search") location.replace(`#${selection}`);
  else location.hash = selection;
  showResponses();
}

function responseFacts({ reward, advantage, tokens, scores, tags, errors }) {
  const verdict = tags.find((tag) => tag === "right" || tag === "wrong");
  const headline = `${verdict ? `${verdict}, ` : ""}reward ${number(reward)}`;
  const notes = [];
  if (Object.keys(scores).length > 1) {
    for (const [name, score] of Object.entries(scores)) notes.push(`${name} ${number(score)}`);
  }
  if (advantage != null) notes.push(`advantage ${number(advantage)}`);
  const faults = tags.includes("truncated") ? ["truncated", ...errors] : errors;
  notes.push([`${number(tokens)} tokens`, ...faults].join(", "));

  const tone = { right: "good", wrong: "bad" }[verdict];
  return element("div", "", element("strong", tone, headline), ...notes.map((note) => element("p", "muted", note)));
}

function markedText(pieces) {
  return element("div", "text", ...pieces.map(([text, kind]) => (kind ? element("mark", kind, text) : text)));
}

// One message or call of an episode. What the model did not write is set apart.
function turnRow([label, pieces]) {
  const sampled = ["assistant", "thinking", "call"].includes(label);
  return element("div", sampled ? "turn" : "turn observed", element("span", "muted", label), markedText(pieces));
}

function responseRow(response) {
  const parts = response.turns.length ? response.turns.map(turnRow) : [markedText(response.pieces)];
  const body = element("div", "", ...parts);
  if (response.failure) body.append(element("p", "extras bad", `The episode failed. ${response.failure}`));
  if (response.extras) body.append(element("p", "extras muted", response.extras));
  return element("div", "response", responseFacts(response), body);
}

function groupCard({ prompt, answer }, responses) {
  const card = element("div", "card group", element("p", "prompt", prompt));
  if (answer !== null) card.append(element("p", "answer muted", `Reference answer: ${answer}`));
  card.append(...responses.map(responseRow));
  return card;
}

function contains(group, response, query) {
  const textOf = (pieces) => pieces.map(([piece]) => piece).join("");
  const turns = response.turns.map(([, pieces]) => textOf(pieces));
  const parts = [group.prompt, group.answer ?? "", textOf(response.pieces), response.failure, ...turns];
  return parts.some((part) => part.toLowerCase().includes(query));
}

// Says what is listed, what the page holds and what the step had, which can be three different numbers.
function describeCount({ run, sample, filter, query }, listed) {
  const { counts, groups, file } = sample;
  const kind = find("#filter").selectedOptions[0].text.replace(/^all /, "");
  const held = groups.flatMap((group) => group.responses).filter((response) => response.tags.includes(filter)).length;
  const total = counts[filter] ?? 0;

  const place = `${severalRuns ? `${run.name}, ` : ""}${sourceName(sample)}, step ${whole(sample.step)}`;
  if (["wrong", "right"].includes(filter) && !counts.wrong && !counts.right) {
    return `These responses are not marked right or wrong (${place}). Show those with no positive reward instead.`;
  }
  const sentences = [`${whole(total)} ${total === 1 ? kind.replace("responses", "response") : kind} in ${place}.`];
  if (held < total) sentences.push(`This page holds ${whole(held)} of them, and ${file} has them all.`);
  if (query) sentences.push(`The search finds ${whole(listed)}.`);
  return sentences.join(" ");
}

function showResponses() {
  const selection = restoreControls();
  const { sample, filter, query } = selection;
  const cards = [];
  let listed = 0;
  for (const group of sample?.groups ?? []) {
    const passing = group.responses.filter((response) => response.tags.includes(filter));
    const found = passing.filter((response) => contains(group, response, query));
    if (found.length) cards.push(groupCard(group, found));
    listed += found.length;
  }
  find("#responses").replaceChildren(...cards);
  find("#count").textContent = sample ? describeCount(selection, listed) : "No responses have been recorded.";
}

fillMenu(find("#run"), runs.map((run) => run.name));
find("#run").parentElement.hidden = !severalRuns;
find("#responses").parentElement.hidden = runs.every(isSupervised);
for (const type of ["input", "change"]) find("#controls").addEventListener(type, recordControl, true);
addEventListener("hashchange", showResponses);
showResponses();
