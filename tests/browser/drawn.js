// Reads the routing view back from what is drawn: the geometry of its marks, its letters and its colours.
(root) => {
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  const all = (name, selector) => [...part(name).querySelectorAll(selector)];
  const numbers = (text) => text.split(" ").map(Number);

  const grounds = all("heatmap", ".mv-ground").flatMap((path) => [...path.getAttribute("d").matchAll(/M\S+ (\S+?)h\S+?v(\S+?)h/g)]);
  const rows = grounds.map(([, top, height]) => Number(top) + height / 2);
  const columns = all("heatmap", "text").filter((text) => text.getAttribute("y") < Number(grounds[0][1]))
    .flatMap((text) => numbers(text.getAttribute("x"))).sort((a, b) => a - b);
  const under = (selector, test) => {
    const paths = all("heatmap", selector);
    return columns.map((x) => rows.map((y) => paths.find((path) => path[test](new DOMPoint(x - 0.5, y)))));
  };
  const lettersByX = (texts) => texts
    .flatMap((text) => numbers(text.getAttribute("x")).map((x, index) => [x, text.textContent[index]]))
    .sort((a, b) => a[0] - b[0]);
  const line = part("queue").querySelector('[data-mark="capacity"]')?.getBBox().x ?? Infinity;
  const queue = (outcome) => rows.map((_, expert) => lettersByX(all("queue", `[data-${outcome}="${expert}"]`)));

  return {
    chips: all("text", "[data-token]").map((chip) => ({
      text: chip.textContent,
      number: getComputedStyle(chip, "::after").content,
      crossed: getComputedStyle(chip, "::before").content !== "none",
      background: getComputedStyle(chip).backgroundColor,
    })),
    shades: under(".mv-shade", "isPointInFill").map((column) => column.map((path) => Number(path?.getAttribute("fill-opacity") ?? 0))),
    dots: under('[data-mark="chosen"]', "isPointInFill").map((column) => column.map(Boolean)),
    crosses: under('[data-mark="dropped"]', "isPointInStroke").map((column) => column.map(Boolean)),
    beforeLine: queue("served").map((row) => row.filter(([x]) => x < line).map(([, letter]) => letter).join("")),
    pastLine: queue("dropped").map((row) => row.filter(([x]) => x > line).map(([, letter]) => letter).join("")),
    freeSlots: part("queue").querySelector('[data-mark="free"]')?.getAttribute("d").match(/M/g).length ?? 0,
    stats: Object.fromEntries(all("stats", "[data-stat]").map((stat) => [stat.dataset.stat, stat.textContent])),
  };
}
