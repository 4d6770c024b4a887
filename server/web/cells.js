// Draws blocks as a grid of cells. Each state has its own shape as well as its own colour.

// In the order of the server's numbers, and then the state that it does not send.
export const STATES = [
  { id: "free", name: "Free", meaning: "Committed, and holding nothing" },
  { id: "cached", name: "Cached", meaning: "Kept for a later prompt with the same prefix, until its room is needed" },
  { id: "used", name: "In use", meaning: "Held by one running sequence" },
  { id: "shared", name: "Shared", meaning: "Held by several running sequences" },
  { id: "uncommitted", name: "Not committed", meaning: "Within the budget, but taking no memory yet" },
];
export const UNCOMMITTED = 4;

const MAP_HEIGHT = 200;
const LEAST_PITCH = 9; // below this the shapes look alike
const MOST_PITCH = 28;

export const mostCells = (width) => Math.max(1, Math.floor(width / LEAST_PITCH)) * Math.floor(MAP_HEIGHT / LEAST_PITCH);

// A cell takes the busiest state among its blocks, so that one live block in a thousand still shows.
export function toCells(runs, blocks, blocksPerCell) {
  const cells = new Uint8Array(Math.ceil(blocks / blocksPerCell));
  let start = 0;
  for (const [state, count] of runs) {
    const last = Math.floor((start + count - 1) / blocksPerCell);
    for (let cell = Math.floor(start / blocksPerCell); cell <= last; cell++) cells[cell] = Math.max(cells[cell], state);
    start += count;
  }
  return cells;
}

export function drawMap(canvas, cells, width) {
  let pitch = MOST_PITCH;
  const columns = () => Math.max(1, Math.floor(width / pitch));
  while (pitch > LEAST_PITCH && Math.ceil(cells.length / columns()) * pitch > MAP_HEIGHT) pitch--;
  draw(canvas, cells, columns(), width / columns());
}

export const drawSwatch = (canvas, state) => draw(canvas, [state], 1, 16);

function draw(canvas, cells, columns, cssPitch) {
  const pitch = cssPitch * devicePixelRatio;
  canvas.width = Math.round(columns * pitch);
  canvas.height = Math.round(Math.ceil(cells.length / columns) * pitch);
  const style = getComputedStyle(document.documentElement);
  const colours = STATES.map(({ id }) => style.getPropertyValue(`--${id}`));
  const context = canvas.getContext("2d");
  const side = Math.round(pitch * 0.82);
  context.lineWidth = Math.max(1, Math.round(side / 16));
  cells.forEach((state, index) => {
    const [x, y] = [index % columns, Math.floor(index / columns)].map((n) => Math.round(n * pitch + (pitch - side) / 2));
    context.fillStyle = context.strokeStyle = colours[state];
    context.beginPath();
    SHAPES[STATES[state].id](context, x, y, side);
  });
}

function outline(context, x, y, side) {
  const line = context.lineWidth;
  context.strokeRect(x + line / 2, y + line / 2, side - line, side - line);
}

function disc(context, x, y, side, radius) {
  context.arc(x + side / 2, y + side / 2, radius, 0, 2 * Math.PI);
  context.fill();
}

const SHAPES = {
  free: outline,
  cached(context, x, y, side) {
    outline(context, x, y, side);
    context.moveTo(x, y + side);
    context.lineTo(x + side, y);
    context.lineTo(x + side, y + side);
    context.fill();
  },
  used: (context, x, y, side) => context.fillRect(x, y, side, side),
  shared: (context, x, y, side) => disc(context, x, y, side, side / 2),
  uncommitted: (context, x, y, side) => disc(context, x, y, side, side / 6),
};
