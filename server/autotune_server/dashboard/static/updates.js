// Applies a job page's update: the rows that changed, and a patch for the charts' data, as patches.py describes it.
(() => {
  function patched(old, patch) {
    if (patch.keys) {
      const changed = Object.entries(patch.keys).map(([key, inner]) => [key, inner ? patched(old[key], inner) : undefined]);
      return { ...old, ...Object.fromEntries(changed) };
    }
    if (patch.items) return patch.items.map((item) => (Array.isArray(item) ? patched(old[item[0]], item[1]) : old[item]));
    if (!patch.splice) return patch.value;
    const [start, count, added] = patch.splice;
    return [...old.slice(0, start), ...added, ...old.slice(start + count)];
  }

  // A new best changes every row's gap, which the server would otherwise have to send.
  function showGaps(best) {
    for (const cell of document.querySelectorAll("#trial-rows .gap")) {
      const gap = (cell.dataset.value / best - 1) * 100;
      const size = Math.abs(gap).toFixed(1);
      const known = best && cell.dataset.value && !cell.parentElement.matches(".best");
      const text = known ? `${gap < 0 && Number(size) ? "−" : "+"}${size}%` : "";
      if (cell.textContent !== text) cell.textContent = text;
    }
  }

  document.addEventListener("received", () => {
    const pulse = document.getElementById("pulse");
    const sent = pulse.querySelector("template");
    if (!sent) return;
    const changed = [...sent.content.children].map((row) => {
      const old = document.getElementById(row.id);
      if (old) Idiomorph.morph(old, row);
      return old ?? document.getElementById("trial-rows").appendChild(row);
    });
    sent.remove();
    showGaps(Number(pulse.dataset.best));
    document.getElementById("trial-table").dispatchEvent(new CustomEvent("rows-changed", { detail: changed }));
    const source = document.getElementById("figures").dataset;
    source.figures = JSON.stringify(patched(JSON.parse(source.figures), JSON.parse(pulse.dataset.figures)));
  });
})();
