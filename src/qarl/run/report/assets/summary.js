// The top of the page: a card for each run with its results, and the tables of settings.

function fact(title, value, note = "") {
  const description = element("dd", "", element("strong", "", value), element("div", "muted", note));
  return element("div", "", element("dt", "", title), description);
}

function stepsFact(run) {
  const planned = run.settings.steps;
  const steps = planned > run.step ? `${whole(run.step)} of ${whole(planned)}` : whole(run.step);
  return fact("Steps", steps, run.has_model ? "" : "unfinished");
}

function trainingFacts(run) {
  const metric = (title, key, format) => fact(title, run.metrics[key] ? format(run.metrics[key]) : MISSING);
  const firstToLast = ({ points, first, last }) => (points.length > 1 ? `${number(first)} → ${number(last)}` : number(last));
  const ofRl = [
    metric("Training reward", "reward/mean", firstToLast),
    metric("Largest mismatch", "mismatch/max_abs", ({ max }) => number(max)),
    metric("Tokens generated", "tokens/generated", ({ sum }) => whole(sum)),
  ];
  const ofSft = [
    metric("Training loss", "loss", firstToLast),
    metric("Tokens trained", "tokens/trained", ({ sum }) => whole(sum)),
  ];
  const facts = [
    stepsFact(run),
    ...(isSupervised(run) ? ofSft : ofRl),
    metric("Time in steps", "time/step", ({ sum }) => duration(sum)),
    metric("Time in evaluation", "time/eval", ({ sum }) => duration(sum)),
  ];
  return element("dl", "facts", ...facts);
}

function interval({ low, high }, format) {
  return low == null || high == null ? "" : `95%: ${format(low)} to ${format(high)}`;
}

function scoreFact(title, score, graded) {
  if (!score) return fact(title, MISSING, "not evaluated");
  const format = graded ? percent : number;
  return fact(title, format(score.value), interval(score, format));
}

function differenceFact({ graded, before, after, gain }) {
  const signed = (value) => (value > 0 ? "+" : "") + number(graded ? 100 * value : value);
  const unit = graded ? " points" : "";
  if (gain?.low != null && gain.high != null) {
    const verdict = gain.low <= 0 && gain.high >= 0 ? ", so it may be noise" : "";
    return fact("Paired difference", signed(gain.value) + unit, interval(gain, signed) + verdict);
  }
  if (before && after) return fact("Difference", signed(after.value - before.value) + unit, "no interval was logged");
  return fact("Paired difference", MISSING);
}

function evaluationFacts(run, evaluation) {
  const { graded, before, after, step, problems } = evaluation;
  // The latest evaluation is the run's result only if no step came after it.
  const isResult = run.has_model && step === run.step;
  const afterTitle = after ? `${isResult ? "After" : "So far"}, at step ${whole(step)}` : "After";
  const facts = [
    scoreFact("Before", before, graded),
    scoreFact(afterTitle, after, graded),
    differenceFact(evaluation),
    fact("Problems", problems == null ? MISSING : whole(problems)),
  ];
  const heading = element("h3", "", evaluationTitle(evaluation));
  return element("div", "evaluation", heading, element("dl", "facts", ...facts));
}

function showSummary() {
  const title = runs.map((run) => run.name).join(" vs ");
  find("#title").textContent = title;
  document.title = `${title} · qarl report`;
  for (const run of runs) {
    const card = element("div", "card", trainingFacts(run));
    if (severalRuns) card.prepend(element("h2", "", runLabel(run)));
    for (const evaluation of run.evaluations) card.append(evaluationFacts(run, evaluation));
    find("#summary").append(card);
  }
}

function settingText(value) {
  if (value === undefined) return MISSING;
  return typeof value === "string" ? value : JSON.stringify(value);
}

function fillSettings(table, rows) {
  const tableRow = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  table.append(tableRow("th", ["Setting", ...runs.map(runLabel)]));
  for (const cells of rows) table.append(tableRow("td", cells));
}

function showSettings() {
  const names = unique(runs.flatMap((run) => Object.keys(run.settings))).sort();
  const rows = names.map((name) => [name, ...runs.map((run) => settingText(run.settings[name]))]);
  const different = rows.filter(([name, ...values]) => name !== "out" && unique(values).length > 1);
  fillSettings(find("#settings table"), rows);
  fillSettings(find("#differences table"), different.length ? different : [["none"]]);
  find("#differences").hidden = !severalRuns;
}

showSummary();
showSettings();
