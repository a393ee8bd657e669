// Filters the module tree. A folded row lists every name that it stands for in data-words.
(() => {
  const leaves = [...document.querySelectorAll("#tree .leaf")];
  const branches = [...document.querySelectorAll("#tree details")].map((node) => [node, node.open]);
  document.getElementById("search").addEventListener("input", (event) => {
    const query = event.target.value.trim().toLowerCase();
    for (const leaf of leaves) leaf.hidden = !leaf.dataset.words.toLowerCase().includes(query);
    for (const [node, openAtFirst] of branches) {
      node.hidden = !node.querySelector(".leaf:not([hidden])");
      node.open = query ? !node.hidden : openAtFirst;
    }
    document.getElementById("nothing").hidden = leaves.some((leaf) => !leaf.hidden);
  });
})();

// Paints the strips of the heat map. Each character of data-most and data-least is one point.
(() => {
  const colour = (shade) => {
    if (shade === "_") return "transparent";
    if (shade === "0") return "#d1242f";
    if (shade === "!") return "#f0b400";
    return `hsl(212 75% ${90 - 5.5 * (shade.charCodeAt(0) - "a".charCodeAt(0))}%)`;
  };
  for (const canvas of document.querySelectorAll("canvas[data-most]")) {
    const { most, least = most } = canvas.dataset;
    [canvas.width, canvas.height] = [most.length, 2];
    const context = canvas.getContext("2d");
    [most, least].forEach((shades, y) =>
      [...shades].forEach((shade, x) => {
        context.fillStyle = colour(shade);
        context.fillRect(x, y, 1, 1);
      }),
    );
  }
})();
