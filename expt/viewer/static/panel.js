// The panel beside the cloud. Names come from users' files, so they are only ever appended as text.

const byId = (id) => document.getElementById(id);
const whole = (count) => count.toLocaleString("en-US");
const percent = (share) => `${(Math.min(100 * share, share < 1 ? 99.9 : 100)).toFixed(1)}%`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function showSummary({ name, total, shown, scores, verdict, counts }) {
  const figures = [];
  if (verdict) figures.push(["Predicted class", verdict.name], ["Score", percent(verdict.score)]);
  if (scores) figures.push(["Accuracy", percent(scores.accuracy)], ["mIoU", percent(scores.miou)]);
  byId("scores").replaceChildren(
    ...figures.map(([term, value]) => element("div", "", element("dt", "", term), element("dd", "", value))),
  );
  const sentences = [
    shown < total
      ? `Thinned evenly to ${whole(shown)} of ${whole(total)} points. Counts and scores are of all points.`
      : `All ${whole(total)} points are drawn.`,
  ];
  if (scores && counts.error[0]) sentences.push(`The ${whole(counts.error[0])} without a label are not scored.`);
  if (counts.prediction && !counts.label) sentences.push("The file has no labels.");
  byId("points").textContent = sentences.join(" ");
  document.title = `${name} - expt view`;
  byId("file").title = name;
}

/** Modes with a `key` get a button, and the file's fields a list. */
function showModes(modes, choose) {
  const fields = modes.filter((mode) => !mode.key);
  byId("modes").replaceChildren(...modes.filter((mode) => mode.key).map((mode) => {
    const button = element("button", "", mode.name);
    return Object.assign(button, { value: mode.id, title: `Key ${mode.key}`, onclick: () => choose(mode.id) });
  }));
  const prompt = Object.assign(new Option("A field of the file", ""), { disabled: true });
  byId("field").replaceChildren(prompt, ...fields.map((mode) => new Option(mode.name, mode.id)));
  byId("field").hidden = !fields.length;
  byId("field").onchange = (event) => choose(event.target.value);
}

function showMode({ id, key, ramp }) {
  for (const button of byId("modes").children) button.setAttribute("aria-pressed", button.value === id);
  byId("field").value = key ? "" : id;
  byId("field").classList.toggle("chosen", !key);
  byId("ramp").hidden = !ramp;
  if (!ramp) return;
  const [low, high] = ramp.range;
  const digits = high > low ? clamp(2 - Math.floor(Math.log10(high - low)), 0, 20) : 6;
  const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: digits });
  byId("gradient").style.background = high > low ? `linear-gradient(to right, ${RAMP})` : RAMP[RAMP.length >> 1];
  byId("low").textContent = number(low);
  byId("high").textContent = number(high);
}

/** A row for each entry that has points or an IoU; the first entry, of points without a class, comes last. */
function showLegend(legend, { heading, entries, counts = [], iou }, changed) {
  const cell = (at) => iou ? [element("span", "iou", iou[at - 1] == null ? "" : percent(iou[at - 1]))] : [];
  const listed = [...counts.keys()].filter((at) => counts[at] || iou?.[at - 1] != null).sort((a, b) => !a - !b);
  const rows = listed.map((at) => {
    const [entry, swatch] = [entries[at], element("span", "swatch")];
    swatch.style.background = entry.colour;
    const texts = [element("span", "name", entry.name), element("span", "count", whole(counts[at]))];
    const row = element("button", "", swatch, ...texts, ...cell(at));
    row.title = "Click to hide or show. Shift-click to show it alone.";
    row.onclick = (event) => {
      const isAlone = listed.every((other) => Boolean(entries[other].hidden) === (other !== at));
      if (event.shiftKey) entries.forEach((other) => { other.hidden = !isAlone && other !== entry; });
      else entry.hidden = !entry.hidden;
      mark();
      changed();
    };
    return row;
  });
  const mark = () => rows.forEach((row, at) => row.setAttribute("aria-pressed", !entries[listed[at]].hidden));
  mark();
  const titles = [element("span", "", heading), element("span", "", "Points")];
  if (iou) titles.push(element("span", "iou", "IoU"));
  legend.replaceChildren(...rows.length ? [element("div", "heading", ...titles), ...rows] : []);
}

function showMessage(text) {
  byId("message").textContent = text;
  byId("message").hidden = !text;
}
