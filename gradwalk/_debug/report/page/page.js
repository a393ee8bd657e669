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
