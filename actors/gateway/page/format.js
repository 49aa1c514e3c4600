// Figures as the page shows them. One that is unknown is a dash.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const grouped = new Intl.NumberFormat("en");
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const round = (value) => Number(value.toPrecision(value < 1 ? 2 : 3));

export const number = known((value) => compact.format(round(value)));
export const whole = known(grouped.format);
export const percent = known((part) => (part > 0 && part < 0.005 ? "<1%" : `${Math.round(part * 100)}%`));
export const clock = known(timeOfDay.format);
export const duration = known((ms) => {
  if (ms > 0 && ms < 0.01) return "<0.01 ms";
  return ms < 999.5 ? `${round(ms)} ms` : `${round(ms / 1000)} s`;
});

export const count = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const shortId = (id) => `#${String(id).slice(-5)}`;
// A hub's name without its owner.
export const shortModel = (name) => name?.replace(/^[\w.-]+\/(?=[\w.-]+$)/, "");
export const sum = (items, of = (item) => item) => items.reduce((total, item) => total + (of(item) ?? 0), 0);
export const ratio = (part, total) => (total > 0 ? part / total : null);

export function clip(text, length) {
  const letters = [...text];
  return letters.length > length ? `${letters.slice(0, length - 1).join("")}…` : text;
}
