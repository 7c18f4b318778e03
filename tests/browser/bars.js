// Reads a bar chart back from its geometry: each bar's height, and the capacity line's, on the scale of its ticks. `table` is what it offers to download.
(host) => {
  const all = (selector) => [...host.querySelectorAll(selector)];
  const ticks = all("[data-tick]").map((tick) => [Number(tick.textContent), Number(tick.getAttribute("y"))]);
  const [[, base], [most, top]] = [ticks[0], ticks.at(-1)];
  const value = (mark) => Math.round((most * (base - mark.getBBox().y)) / (base - top)) + 0;
  const series = [0, 1].map((place) => all(`[data-bar="${place}"]`).sort((a, b) => a.getBBox().x - b.getBBox().x));
  return {
    bars: series.filter(({ length }) => length).map((bars) => bars.map(value)),
    table: host.csv.split("\r\n").slice(1).map((row) => row.split(",").slice(1).map(Number)),
    line: all('[data-mark="capacity"]').map(value)[0] ?? null,
    strong: series[0].flatMap((bar, expert) => (getComputedStyle(bar).opacity === "1" ? [expert] : [])),
  };
}
