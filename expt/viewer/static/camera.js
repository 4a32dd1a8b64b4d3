// A camera that orbits a target, with z up. Lengths on the screen are in heights of the canvas, from its middle.

const FOCAL = 1.6; // about 35 degrees from top to bottom
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Camera {
  /** Looks down at a slant on a box around the origin, from just far enough to see all of it. */
  frame(halfSize, aspect) {
    this.radius = Math.hypot(...halfSize) || 1;
    this.target = [0, 0, 0];
    this.yaw = halfSize[1] > 1.3 * halfSize[0] ? 1.1 : -0.45; // the long side lies across the screen
    this.pitch = 0.6;
    this.distance = 4 * this.radius;
    const corners = [...Array(8).keys()].map((bits) => halfSize.map((half, axis) => (bits >> axis) & 1 ? half : -half));
    for (let round = 0; round < 12; round++) { // in perspective, each move changes the outline a little
      const [[right, up, back], eye] = [this.axes(), this.eye()];
      const offsets = corners.map((corner) => corner.map((value, axis) => value - eye[axis]));
      const [x, y] = [right, up].map((axis) => {
        const places = offsets.map((offset) => FOCAL * dot(offset, axis) / -dot(offset, back));
        const [low, high] = [Math.min(...places), Math.max(...places)];
        return { middle: (low + high) / 2, span: high - low };
      });
      this.pan(-x.middle, -y.middle);
      const filled = Math.max(x.span / aspect, y.span) / 0.92;
      this.distance = Math.max(this.distance * Math.sqrt(filled), 2 * this.radius);
    }
  }

  /** Right, up and towards the viewer. */
  axes() {
    const [sy, cy, sp, cp] = [Math.sin(this.yaw), Math.cos(this.yaw), Math.sin(this.pitch), Math.cos(this.pitch)];
    return [[cy, sy, 0], [-sy * sp, cy * sp, cp], [sy * cp, -cy * cp, sp]];
  }

  eye() {
    const back = this.axes()[2];
    return this.target.map((value, axis) => value + this.distance * back[axis]);
  }

  orbit(x, y) {
    this.yaw -= 4 * x;
    this.pitch = clamp(this.pitch - 4 * y, -Math.PI / 2, Math.PI / 2);
  }

  pan(x, y) {
    const [right, up] = this.axes();
    this.target = this.target.map((value, axis) => value - (x * right[axis] + y * up[axis]) * this.distance / FOCAL);
  }

  /** What lies at (x, y), as far away as the target, stays there. */
  zoom(factor, x = 0, y = 0) {
    const distance = clamp(this.distance / factor, this.radius / 1e4, this.radius * 1e3);
    const share = distance / this.distance - 1;
    this.pan(x * share, y * share);
    this.distance = distance;
  }

  /** Makes the nearest visible point within `reach` of (x, y) the target. */
  centre(positions, isVisible, x, y, reach) {
    const [[right, up, back], eye, offset] = [this.axes(), this.eye(), [0, 0, 0]];
    let nearest = Infinity;
    for (let index = 0; index < positions.length / 3; index++) {
      for (let axis = 0; axis < 3; axis++) offset[axis] = positions[3 * index + axis] - eye[axis];
      const depth = -dot(offset, back);
      if (depth <= 0 || depth >= nearest) continue;
      const [across, along] = [FOCAL * dot(offset, right) / depth - x, FOCAL * dot(offset, up) / depth - y];
      if (across * across + along * along < reach * reach && isVisible(index)) {
        nearest = this.distance = depth;
        this.target = Array.from(positions.subarray(3 * index, 3 * index + 3));
      }
    }
  }
}
