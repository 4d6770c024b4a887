// Numbers, for people to read.

export const number = (value) => Math.round(value).toLocaleString("en-US");
export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const rate = (value) => (value > 0 && value < 100 ? value.toFixed(1) : number(value));
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

export function size(bytes) {
  const power = [4, 3, 2, 1].find((each) => bytes >= 1024 ** each);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}
