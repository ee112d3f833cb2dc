// The pixels of the viewport's layers: the windowed scan, the heat map and the lung outline.

import { clamp } from "./dom.js";

const HEAT_RENDER_SIZE = 256;
// From weak to strong evidence. None of them resembles the outline's color.
const HEAT_COLORS = [
  [120, 28, 109],
  [188, 55, 84],
  [237, 105, 37],
  [251, 180, 26],
  [252, 255, 164],
];

/** Draw `pixels` onto `canvas`, with the values in the window spread from black to white. */
export function renderScan(canvas, pixels, { center, width, isInverted }) {
  const grays = new Uint32Array(65536).map((_, stored) => {
    const fraction = clamp((pixels.slope * stored + pixels.intercept - center) / width + 0.5, 0, 1);
    return 0xff000000 | (0x010101 * Math.round(255 * (isInverted ? 1 - fraction : fraction)));
  });
  const image = new ImageData(pixels.width, pixels.height);
  const output = new Uint32Array(image.data.buffer);
  const { values } = pixels;
  for (let index = 0; index < values.length; index++) output[index] = grays[values[index]];
  putImage(canvas, image);
}

/** Return a canvas of the positive values. They are faint if the negative ones are larger. */
export function renderHeatmap(grid) {
  const max = Math.max(...grid.flat().map(Math.abs), Number.MIN_VALUE);
  const image = new ImageData(HEAT_RENDER_SIZE, HEAT_RENDER_SIZE);
  const toGrid = (pixel) => ((pixel + 0.5) * grid.length) / HEAT_RENDER_SIZE - 0.5;
  const channels = [0, 1, 2].map((channel) => HEAT_COLORS.map((color) => color[channel]));
  for (let y = 0; y < HEAT_RENDER_SIZE; y++) {
    const row = grid.map((_, column) =>
      interpolateValues(
        grid.map((cells) => cells[column]),
        toGrid(y),
      ),
    );
    for (let x = 0; x < HEAT_RENDER_SIZE; x++) {
      const heat = clamp(interpolateValues(row, toGrid(x)) / max, 0, 1);
      const color = channels.map((values) => interpolateValues(values, heat * (values.length - 1)));
      image.data.set([...color, 255 * heat], 4 * (y * HEAT_RENDER_SIZE + x));
    }
  }
  const canvas = document.createElement("canvas");
  putImage(canvas, image);
  return canvas;
}

/** Return a smooth closed path through each polygon, in fractions of the image's size. */
export function createOutlinePath(polygons) {
  const path = new Path2D();
  const getMidpoint = (first, second) => [(first[0] + second[0]) / 2, (first[1] + second[1]) / 2];
  for (const points of polygons) {
    path.moveTo(...getMidpoint(points.at(-1), points[0]));
    points.forEach((point, index) =>
      path.quadraticCurveTo(...point, ...getMidpoint(point, points[(index + 1) % points.length])),
    );
  }
  return path;
}

function interpolateValues(values, position) {
  const index = clamp(Math.floor(position), 0, values.length - 2);
  const weight = clamp(position - index, 0, 1);
  return (1 - weight) * values[index] + weight * values[index + 1];
}

function putImage(canvas, image) {
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
}
