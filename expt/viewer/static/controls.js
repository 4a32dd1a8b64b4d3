// Mouse, touch and keys move the camera.

/** Calls `moved` after each change, and `centre(x, y)` on a double click. `keys` are further keys with their actions. */
function attachControls(canvas, camera, { moved, centre, keys }) {
  const pointers = new Map();

  function place(event) {
    const box = canvas.getBoundingClientRect();
    return [(event.clientX - box.left - box.width / 2) / box.height, 0.5 - (event.clientY - box.top) / box.height];
  }

  /** The middle of the pointers that are down, and how far the first two are apart. */
  function grip() {
    const [a, b = a] = pointers.values();
    return { x: (a[0] + b[0]) / 2, y: (a[1] + b[1]) / 2, span: Math.hypot(a[0] - b[0], a[1] - b[1]) };
  }

  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, place(event));
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = grip();
    pointers.set(event.pointerId, place(event));
    const now = grip();
    const pans = pointers.size > 1 || event.buttons & 6 || event.shiftKey || event.ctrlKey || event.metaKey;
    camera[pans ? "pan" : "orbit"](now.x - before.x, now.y - before.y);
    if (before.span && now.span) camera.zoom(now.span / before.span, now.x, now.y);
    moved();
  });
  for (const end of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(end, (event) => pointers.delete(event.pointerId));
  }
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  canvas.addEventListener("dblclick", (event) => centre(...place(event)));
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1); // a touchpad's pinch sets Ctrl
    camera.zoom(Math.exp(-clamp(pixels, -400, 400) / 600), ...place(event));
    moved();
  }, { passive: false });

  const arrows = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
  const zooms = { "+": 1.2, "=": 1.2, "-": 1 / 1.2 };
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.matches("select") || (key in arrows && target.matches("[type=range]"))) return; // these use keys too
    if (key in arrows) camera[event.shiftKey ? "pan" : "orbit"](...arrows[key].map((sign) => 0.04 * sign));
    else if (key in zooms) camera.zoom(zooms[key]);
    else if (key.toLowerCase() in keys) keys[key.toLowerCase()]();
    else return;
    event.preventDefault();
    moved();
  });
}
