// The charts. Chart.js draws the lines. Legends and values are HTML, so that they wrap and a screen reader gets them.

// `share` shows values as percentages, and `zero` starts the axis at 0.
const CHARTS = [
  { title: "Reward", note: "Mean over the step's responses", keys: ["reward/mean"] },
  ...(runs.some(isSupervised) ? [{ title: "Loss", note: "Mean over the step's trained tokens", keys: ["loss"] }] : []),
  ...evaluationCharts(),
  { title: "Response length", note: "Mean, in tokens", keys: ["response/length"] },
  { title: "Truncated", note: "Responses cut off at the length limit", keys: ["response/truncated"], share: true },
  { title: "Turns", note: "Mean, in an episode", keys: ["episode/turns"], zero: true },
  { title: "Calls", note: "In the step's episodes", keys: ["episode/calls", "episode/failed_calls"], zero: true },
  { title: "Failed episodes", note: "Left out of the step", keys: ["episode/failures"], zero: true },
  { title: "Entropy", note: "A fall toward 0 means less exploring", keys: ["entropy"] },
  { title: "Mismatch", note: "Largest gap in log-probs", keys: ["mismatch/max_abs"], zero: true },
  { title: "Outside the trust band", note: "Trained responses that were dropped", keys: ["band/dropped"], share: true },
  { title: "Error tokens", note: "Responses that have some", keys: ["errors/repetition", "errors/garbled"], share: true },
  { title: "Gradient norm", note: "Per step", keys: ["grad_norm"], zero: true },
  { title: "Codes flipped", note: "Quantized weights that the step changed", keys: ["weights/flipped"], share: true },
  { title: "Step time", note: "In seconds, without evaluation", keys: ["time/step"], zero: true },
];

const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(name);

function evaluationCharts() {
  const charts = new Map();
  for (const evaluation of runs.flatMap((run) => run.evaluations)) {
    const { key, graded } = evaluation;
    charts.set(key, { title: evaluationTitle(evaluation), note: "Evaluation", keys: [key], share: graded });
  }
  return charts.values();
}

// One line for each run and key. Colour tells runs apart, or else the keys of a single run.
function linesOf(keys) {
  const lines = [];
  for (const [runIndex, run] of runs.entries()) {
    for (const [keyIndex, key] of keys.entries()) {
      const curve = run.metrics[key];
      if (!curve) continue;
      const names = severalRuns ? [run.name] : [];
      if (keys.length > 1 || !severalRuns) names.push(key);
      const lineColour = colour(severalRuns ? runIndex : keyIndex);
      lines.push({
        label: names.join(": "),
        data: curve.points.map(([firstStep, step, value]) => ({ firstStep, step, value })),
        mergedBy: curve.merged_by,
        borderColor: lineColour,
        backgroundColor: lineColour,
        borderDash: severalRuns && keyIndex > 0 ? [6, 3] : [],
        borderWidth: 1.6,
        pointRadius: curve.points.length <= 25 ? 2.5 : 0,
        clip: false,
      });
    }
  }
  return lines;
}

function describePoint({ firstStep, step, value }, mergedBy, format) {
  if (firstStep === step) return `${format(value)} at step ${whole(step)}`;
  return `${format(value)}, the ${mergedBy} of steps ${whole(firstStep)} to ${whole(step)}`;
}

function chartOptions({ format, fromZero, allZero }) {
  const lastStep = Math.max(1, ...runs.map((run) => run.step));
  // Colours are functions, so that each redraw takes them from the current theme.
  const text = () => themeColour("--muted");
  const line = () => themeColour("--line");
  return {
    animation: false,
    maintainAspectRatio: false,
    locale: "en",
    events: [],
    parsing: { xAxisKey: "step", yAxisKey: "value" },
    plugins: { legend: { display: false }, tooltip: { enabled: false } },
    scales: {
      x: {
        type: "linear",
        min: 0,
        max: lastStep,
        grid: { display: false },
        border: { display: false },
        ticks: { color: text, precision: 0, maxTicksLimit: 7, maxRotation: 0 },
      },
      y: {
        beginAtZero: fromZero,
        ...(allZero && { min: 0, max: 1 }),
        grid: { color: line },
        border: { display: false },
        ticks: { color: text, maxTicksLimit: 6, callback: format },
      },
    },
  };
}

// A line's name, which also hides and shows it, and a place for its value.
function legendItem(chart, line, index) {
  const stroke = element("span", "stroke");
  stroke.style.borderColor = line.borderColor;
  if (line.borderDash.length) stroke.style.borderTopStyle = "dashed";
  const canHide = chart.data.datasets.length > 1;
  const name = element(canHide ? "button" : "span", "label", stroke, line.label);
  if (canHide) {
    name.setAttribute("aria-pressed", true);
    name.addEventListener("click", () => {
      const visible = !chart.isDatasetVisible(index);
      name.setAttribute("aria-pressed", visible);
      chart.setDatasetVisibility(index, visible);
      chart.update();
    });
  }
  return element("li", "", name, element("span", "reading muted"));
}

// The legend gives each line's value at a cursor, which the pointer and the arrow keys move.
function addCursor(chart, legend, format) {
  const lines = chart.data.datasets;
  const stops = lines.flatMap((line) => line.data);
  const steps = unique(stops.map((point) => point.step)).sort((a, b) => a - b);
  const last = steps.length - 1;
  let cursor = last;

  function moveTo(position) {
    cursor = Math.max(0, Math.min(position, last));
    const readings = legend.querySelectorAll(".reading");
    const marked = [];
    for (const [datasetIndex, line] of lines.entries()) {
      const point = nearest(line.data, steps[cursor]);
      readings[datasetIndex].textContent = describePoint(point, line.mergedBy, format);
      marked.push({ datasetIndex, index: line.data.indexOf(point) });
    }
    chart.setActiveElements(marked);
    chart.render();
  }

  chart.canvas.addEventListener("pointermove", (event) => {
    const point = nearest(stops, chart.scales.x.getValueForPixel(event.offsetX));
    moveTo(steps.indexOf(point.step));
  });
  chart.canvas.addEventListener("keydown", (event) => {
    const targets = { ArrowLeft: cursor - 1, ArrowRight: cursor + 1, Home: 0, End: last };
    // With Alt or Command, the arrows are the browser's Back and Forward.
    if (!(event.key in targets) || event.altKey || event.metaKey) return;
    event.preventDefault();
    moveTo(targets[event.key]);
  });
  moveTo(last);
}

function addLineChart(parent, { title, note, keys, share = false, zero = false }) {
  const lines = linesOf(keys);
  if (!lines.length) return;
  const format = share ? percent : number;
  const points = lines.flatMap((line) => line.data);
  const allZero = points.every((point) => point.value === 0);
  let caption = allZero ? `${note}: exactly 0 throughout` : note;
  if (points.some((point) => point.firstStep < point.step)) {
    caption += `. A point is the ${lines[0].mergedBy} of several steps`;
  }

  const canvas = element("canvas");
  canvas.tabIndex = 0;
  // A screen reader passes the arrow keys on only to an element with this role.
  canvas.setAttribute("role", "application");
  canvas.setAttribute("aria-label", title);
  canvas.setAttribute("aria-describedby", "chart-help");
  const legend = element("ul", "legend");
  legend.setAttribute("aria-live", "polite");
  const plot = element("div", "plot", canvas);
  parent.append(element("div", "card", element("h3", "", title), element("p", "muted", caption), plot, legend));

  const options = chartOptions({ format, fromZero: share || zero, allZero });
  const chart = new Chart(canvas, { type: "line", data: { datasets: lines }, options });
  legend.append(...lines.map((line, index) => legendItem(chart, line, index)));
  addCursor(chart, legend, format);
}

function timeParts(run) {
  const total = (name) => run.metrics[`time/${name}`]?.sum ?? 0;
  const other = total("step") - total("rollout") - total("reward") - total("update");
  return [
    { name: "rollout", seconds: total("rollout"), shade: "#2aa7c4" },
    { name: "reward", seconds: total("reward"), shade: "#e0b33b" },
    { name: "update", seconds: total("update"), shade: "#8a7be6" },
    { name: "evaluation", seconds: total("eval"), shade: "#1fa37a" },
    { name: "other", seconds: Math.max(0, other), shade: "#9aa3b2" },
  ];
}

function addTimeChart(parent) {
  const totalOf = (run) => timeParts(run).reduce((sum, part) => sum + part.seconds, 0);
  const timed = runs.filter((run) => totalOf(run) > 0);
  if (!timed.length) return;
  const perStep = (run, seconds) => seconds / Math.max(1, run.step);
  const slowest = Math.max(...timed.map((run) => perStep(run, totalOf(run))));

  const note = element("p", "muted", "Time per step, over the whole run");
  const card = element("div", "card", element("h3", "", "Where the time went"), note);
  card.id = "time";
  card.tabIndex = 0;
  for (const run of timed) {
    const bar = element("div", "bar");
    const legend = element("ul", "legend");
    for (const { name, seconds, shade } of timeParts(run)) {
      const segment = element("span");
      segment.style.width = `${(100 * perStep(run, seconds)) / slowest}%`;
      segment.style.background = shade;
      bar.append(segment);
      const reading = `${duration(perStep(run, seconds))}, ${whole((100 * seconds) / totalOf(run))}%`;
      legend.append(element("li", "", element("span", "", dot(shade), name), element("span", "muted", reading)));
    }
    card.append(element("div", "times", severalRuns ? run.name : "", bar, legend));
  }
  parent.append(card);
}

// The metrics with no chart of their own are drawn only when their section is opened.
function addOtherCharts(section) {
  const charted = CHARTS.flatMap((chart) => chart.keys);
  const keys = unique(runs.flatMap((run) => Object.keys(run.metrics)));
  const others = keys.filter((key) => !charted.includes(key)).sort();
  const draw = () => {
    for (const key of others) addLineChart(section.querySelector(".grid"), { title: key, note: "Per step", keys: [key] });
  };
  section.hidden = !others.length;
  section.addEventListener("toggle", draw, { once: true });
}

function showCharts() {
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  Chart.defaults.font.size = 11;
  for (const chart of CHARTS) addLineChart(find("#charts"), chart);
  addTimeChart(find("#charts"));
  addOtherCharts(find("#more"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    for (const chart of Object.values(Chart.instances)) chart.update();
  });
}

showCharts();
