// Draws the figures that the server put in the page, in the colours of the current theme.
(() => {
  const CONFIG = {
    displaylogo: false,
    responsive: true,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
    showTips: false,
  };
  const AXIS = { gridcolor: "--line", zeroline: false, automargin: true, title: { standoff: 8, font: { size: 12 } } };
  const THEME = JSON.stringify({
    paper_bgcolor: "--card",
    plot_bgcolor: "--card",
    font: { color: "--text", size: 12, family: "Inter, system-ui, sans-serif" },
    margin: { t: 28, r: 12, b: 10, l: 10 },
    xaxis: AXIS,
    yaxis: AXIS,
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom", font: { size: 11 }, traceorder: "normal" },
    hovermode: "closest",
    hoverlabel: { bgcolor: "--card", bordercolor: "--edge", font: { color: "--text" }, align: "left" },
    modebar: { bgcolor: "--card", color: "--edge", activecolor: "--accent" },
  });

  function themed(json) {
    const style = getComputedStyle(document.documentElement);
    const resolve = (name) => (Array.isArray(name) ? name.map(resolve) : style.getPropertyValue(name).trim());
    return JSON.parse(json, (key, value) => (key.endsWith("color") ? resolve(value) : value));
  }

  const drawn = new Map();
  function draw() {
    const source = document.getElementById("figures").dataset;
    const figures = themed(source.figures);
    const theme = themed(THEME);
    const cards = [...document.querySelectorAll("figure[id^=figure-]")];
    const figureOf = (card) => figures[card.id.slice("figure-".length)];
    for (const card of cards) card.hidden = !figureOf(card);
    for (const card of cards.filter(figureOf)) {
      const { data, layout, caption, height, min_width: minWidth } = figureOf(card);
      const chart = card.querySelector(".chart");
      const [first, state, help] = [!chart.data, JSON.stringify([figureOf(card), theme]), card.querySelector(".help")];
      if (drawn.get(card) === state) {
        Plotly.Plots.resize(chart);
        continue;
      }
      drawn.set(card, state);
      if (help.textContent !== caption) help.textContent = caption;
      Object.assign(chart.style, { height: height ? `${height}px` : "", minWidth: minWidth ? `${minWidth}px` : "" });
      // A steady uirevision keeps the reader's zoom. On a touch screen, dragging scrolls the page.
      const dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
      const frame = { template: { layout: themed(THEME) }, uirevision: "kept", dragmode, autosize: true };
      Plotly.react(chart, data, { ...layout, ...frame }, CONFIG);
      if (!first) {
        Plotly.Plots.resize(chart);
      } else if (source.job) {
        chart.on("plotly_click", ({ points: [{ customdata: number }] }) => {
          if (Number.isInteger(number)) location.href = document.getElementById(`trial-${number}`).href;
        });
      }
    }
  }

  if (!window.Plotly) return;
  document.addEventListener("refreshed", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  draw();
})();
