// What is shown, and how a choice in the panel changes it.

const content = JSON.parse(byId("content").textContent);
const canvas = document.querySelector("canvas");
const camera = new Camera();
const classes = [{ name: "no label", colour: "#626a78" }, ...content.classes];
const outcomes = [
  { name: "no label", colour: "#4a5568" },
  { name: "right", colour: "#b9c4cf" },
  { name: "wrong", colour: "#ff3d5a" },
];
const unpacked = new Map(); // the arrays of the cloud that is shown
let renderer, cloud, modes, mode, wantedMode;
let scene; // what is drawn: it follows `cloud` and `mode` once their arrays are unpacked
let [turn, isLoading, isDrawPending] = [0, false, false];

/** Undoes `_packed` of page.py. */
async function unpack(id, rows, Kind) {
  const text = atob(byId(id).textContent);
  const deflated = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) deflated[at] = text.charCodeAt(at);
  const stream = new ReadableStream({ start(source) { source.enqueue(deflated); source.close(); } });
  const reader = stream.pipeThrough(new DecompressionStream("deflate")).getReader();
  const parts = [];
  for (let part; !(part = await reader.read()).done;) parts.push(part.value);
  const bytes = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 0));
  const width = bytes.length / rows;
  let [plane, row] = [0, 0];
  for (const part of parts) {
    for (let at = 0; at < part.length; at++) {
      bytes[row * width + plane] = part[at];
      if (++row === rows) [plane, row] = [plane + 1, 0];
    }
  }
  return new Kind(bytes.buffer);
}

function array(id, Kind = Float32Array) {
  if (id && !unpacked.has(id)) unpacked.set(id, unpack(id, cloud.shown, Kind));
  return unpacked.get(id);
}

function modesOf({ counts, ramps, colour, fields }) {
  return [
    counts.prediction && { id: "prediction", key: "1", name: "Prediction", paint: "classes" },
    counts.label && { id: "label", key: "2", name: "Label", paint: "classes", byLabel: true },
    counts.error && { id: "error", key: "3", name: "Error", paint: "outcome", byLabel: true },
    ramps.confidence && { id: "confidence", key: "4", name: "Confidence", paint: "value", ramp: ramps.confidence },
    { id: "height", key: "5", name: "Height", paint: "height", ramp: ramps.height },
    colour && { id: "colour", key: "6", name: "Colour", paint: "colour" },
    ...fields.map((field) => ({ id: `field ${field.name}`, name: field.name, paint: "value", ramp: field })),
  ].filter(Boolean);
}

function redraw() {
  document.body.setAttribute("aria-busy", true);
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    if (isLoading) return;
    if (renderer && scene) {
      const hasClasses = scene.arrays.label || scene.arrays.prediction; // else no legend could show the points again
      renderer.setArrays(scene.arrays);
      renderer.setTable([...outcomes, ...classes].map((entry) => hasClasses ? entry : { colour: entry.colour }));
      renderer.draw(camera, { ...scene, scale: 2 ** byId("size").value, shading: byId("shading").checked });
    }
    document.body.setAttribute("aria-busy", false);
  });
}

function fail(error) {
  showMessage(`The points cannot be drawn. ${error.message}`);
  [scene, isLoading] = [null, false];
  redraw();
}

/** A file that lacks the wanted mode takes its first; the wish holds for the next file. */
async function chooseMode(id) {
  mode = modes.find((each) => each.id === id) ?? modes[0];
  wantedMode = id;
  const { counts, scores, spacing } = cloud;
  const { paint, ramp } = mode;
  const byLabel = Boolean(mode.byLabel || !counts.prediction);
  const [heading, counted] = byLabel ? ["Labelled as", counts.label] : ["Predicted as", counts.prediction];
  showMode(mode);
  showLegend(byId("classes"), { heading, entries: classes, counts: counted, iou: scores?.iou }, redraw);
  const errors = paint === "outcome" ? counts.error : [];
  showLegend(byId("outcomes"), { heading: "Prediction", entries: outcomes, counts: errors }, redraw);
  redraw();
  if (!renderer) return;

  const mine = ++turn;
  isLoading = true;
  const [pos, label, prediction, value, colour] = await Promise.all([
    ...[cloud.pos, cloud.label, cloud.prediction, ramp?.array].map((name) => array(name)),
    paint === "colour" && array(cloud.colour, Uint8Array),
  ]);
  if (mine !== turn) return;
  const range = ramp ? ramp.range.map((end) => end - ramp.origin) : [0, 1];
  scene = { arrays: { pos, label, prediction, value, colour }, paint, byLabel, range, spacing };
  isLoading = false;
  showMessage("");
  redraw();
}

const choose = (id) => chooseMode(id).catch(fail);

function resetView() {
  camera.frame(cloud.halfSize, canvas.clientWidth / canvas.clientHeight || 1);
  redraw();
}

function chooseFile(index) {
  byId("file").selectedIndex = (index + content.clouds.length) % content.clouds.length;
  cloud = content.clouds[byId("file").selectedIndex];
  modes = modesOf(cloud);
  unpacked.clear();
  showSummary(cloud);
  showModes(modes, choose);
  resetView();
  choose(wantedMode);
}

function centre(x, y) {
  if (!scene) return;
  const { arrays: { pos, label, prediction }, paint, byLabel } = scene;
  const kinds = byLabel ? label : prediction;
  const outcome = (at) => outcomes[label[at] && (label[at] === prediction[at] ? 1 : 2)];
  const isVisible = (at) => !(kinds && classes[kinds[at]].hidden) && !(paint === "outcome" && outcome(at).hidden);
  camera.centre(pos, isVisible, x, y, 8 / canvas.clientHeight);
  redraw();
}

function startRenderer() {
  const gl = canvas.getContext("webgl2", { antialias: false, depth: false, preserveDrawingBuffer: true });
  try {
    if (!gl) {
      throw new Error("This browser has no WebGL 2, or it is switched off. Turn on hardware acceleration in its "
        + "settings, or open the page in a current Chrome, Edge, Firefox or Safari.");
    }
    renderer = new Renderer(gl);
  } catch (error) {
    fail(error);
  }
}

function start() {
  byId("run").textContent = content.title;
  byId("notes").append(...content.notes.map((note) => element("p", "", note)));
  content.clouds.forEach(({ name, verdict }) => byId("file").add(new Option(verdict ? `${name}: ${verdict.name}` : name)));
  const step = (by) => () => chooseFile(byId("file").selectedIndex + by);
  byId("file").onchange = step(0);
  byId("previous").onclick = step(-1);
  byId("next").onclick = step(1);
  byId("previous").hidden = byId("next").hidden = content.clouds.length < 2;
  byId("size").oninput = byId("shading").onchange = redraw;
  byId("reset").onclick = resetView;

  const keys = { r: resetView, p: step(-1), n: step(1) };
  for (const key of "123456") keys[key] = () => choose(modes.find((each) => each.key === key)?.id ?? wantedMode);
  attachControls(canvas, camera, { moved: redraw, centre, keys });
  new ResizeObserver(redraw).observe(canvas);
  canvas.addEventListener("webglcontextlost", (event) => {
    event.preventDefault(); // which asks for it back
    renderer = null;
    turn++;
    fail(new Error("The browser took WebGL away. Reload the page, or write it with a lower --max-points."));
  });
  canvas.addEventListener("webglcontextrestored", () => {
    startRenderer();
    choose(wantedMode);
  });
  startRenderer();
  chooseFile(0);
}

start();
