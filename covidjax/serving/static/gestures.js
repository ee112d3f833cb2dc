// Mouse and touch input on the viewport.

import { isPressed } from "./dom.js";

const RIGHT_BUTTON_MASK = 2;
const ZOOM_PER_WHEEL_PIXEL = 0.002;
const WHEEL_PIXELS_PER_SLICE = 40; // a touchpad sends many small steps

export function bindGestures(caseView) {
  const { viewport, windowControls } = caseView;
  const { canvas } = viewport;
  const pointers = new Map(); // the last point of each pointer that is down
  let wheelPixels = 0;

  function getPoint(event) {
    const box = canvas.getBoundingClientRect();
    return { x: event.clientX - box.x - box.width / 2, y: event.clientY - box.y - box.height / 2 };
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, getPoint(event));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointerleave = () => viewport.setPointer(null);
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.ondblclick = () => caseView.resetView();

  canvas.onpointermove = (event) => {
    const point = getPoint(event);
    const previous = pointers.get(event.pointerId);
    viewport.setPointer(point);
    if (!previous) return;
    pointers.set(event.pointerId, point);
    const [deltaX, deltaY] = [point.x - previous.x, point.y - previous.y];
    const other = [...pointers.values()].find((candidate) => candidate !== point);
    if (other) {
      const getDistance = ({ x, y }) => Math.max(Math.hypot(x - other.x, y - other.y), 1);
      const midpoint = { x: (point.x + other.x) / 2, y: (point.y + other.y) / 2 };
      viewport.panImage(deltaX / 2, deltaY / 2);
      viewport.zoomImage(getDistance(point) / getDistance(previous), midpoint);
    } else if (event.buttons & RIGHT_BUTTON_MASK || isPressed("window-tool")) {
      windowControls.dragWindow(deltaX, deltaY);
    } else {
      viewport.panImage(deltaX, deltaY);
    }
  };

  canvas.onwheel = (event) => {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey || !caseView.isVolume) {
      viewport.zoomImage(Math.exp(-ZOOM_PER_WHEEL_PIXEL * event.deltaY), getPoint(event));
    } else if (Math.abs((wheelPixels += event.deltaY)) >= WHEEL_PIXELS_PER_SLICE) {
      caseView.moveSlice(Math.sign(wheelPixels));
      wheelPixels = 0;
    }
  };
}
