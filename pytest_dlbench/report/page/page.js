"use strict";
// Users' text only ever goes into textContent, or into a chart's data.
(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const [filter, themeButton, damaged] = ["filter", "theme", "damaged"].map((id) => document.getElementById(id));
  const tabs = [];
  let theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";

  function add(parent, tag, text = "", className = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
  }

  // A history has hundreds of charts, so each is drawn when it comes into sight.
  const charts = new Map();
  const inSight = new IntersectionObserver((seen) => {
    for (const { target } of seen.filter((one) => one.isIntersecting)) {
      inSight.unobserve(target);
      draw(target);
    }
  }, { rootMargin: "300px" });

  async function draw(plot) {
    const chart = charts.get(plot);
    const size = { width: plot.clientWidth, autosize: { type: "fit-x", contains: "padding" } };
    const runs = chart.spec.transform ? { datasets: { runs: data.runs } } : {};
    const spec = structuredClone({ ...chart.spec, ...size, ...runs });
    chart.drawn?.finalize();
    chart.drawn = await vegaEmbed(plot, spec, {
      mode: "vega-lite", actions: false, renderer: "svg", config: data.themes[theme], tooltip: { theme },
    });
  }

  function redraw() {
    document.documentElement.className = theme;
    themeButton.textContent = theme === "dark" ? "Light" : "Dark";
    for (const plot of charts.keys()) inSight.observe(plot);
  }

  function addTab(name) {
    const button = add(document.querySelector("nav"), "button", name);
    const section = add(document.querySelector("main"), "section");
    const tab = { name, button, section, count: add(button, "small"), items: [] };
    tab.none = add(section, "p", "Nothing here matches the filter.");
    button.onclick = () => show(tab);
    tabs.push(tab);
    return tab;
  }

  function show(chosen) {
    for (const tab of tabs) {
      tab.section.hidden = tab !== chosen;
      tab.button.setAttribute("aria-current", tab === chosen);
    }
    scrollTo(0, 0);
  }

  function applyFilter() {
    const words = filter.value.toLowerCase().split(/\s+/).filter((word) => word && word !== "-");
    const passes = (text) => words.every((w) => (w[0] === "-" ? !text.includes(w.slice(1)) : text.includes(w)));
    for (const tab of tabs) {
      for (const item of tab.items) item.element.hidden = !passes(item.text);
      const shown = tab.items.filter((item) => !item.element.hidden);
      tab.count.textContent = shown.filter((item) => !item.uncounted).length;
      if (words.length) for (const item of shown) item.element.closest("details")?.setAttribute("open", "");
      tab.none.hidden = shown.length > 0 || !tab.items.length;
    }
  }

  function showTrend(position) {
    const trends = tabs.find((tab) => tab.name === "Trends");
    const { element } = trends.items[position];
    if (element.hidden) {
      filter.value = "";
      applyFilter();
    }
    show(trends);
    document.querySelector(".chosen")?.classList.remove("chosen");
    element.classList.add("chosen");
    element.scrollIntoView();
  }

  function addTable(parent, headings) {
    const table = add(add(parent, "div", "", "sheet"), "table");
    const head = add(table, "tr");
    for (const name of headings) add(head, "th", name);
    return table;
  }

  function addGate(tab) {
    const { title, note, warnings, rows } = data.gate;
    const gate = Object.assign(add(tab.section, "div"), { id: "gate" });
    add(gate, "h2", title, "heading");
    add(gate, "p", note, "about");
    for (const text of warnings) add(gate, "p", text, "warning");
    const headings = ["Ratio", "", "Benchmark", "Interval", "Time per call"];
    const [changes, others] = [true, false].map((wanted) => rows.filter((row) => row.is_change === wanted));
    if (changes.length) {
      const table = addTable(gate, headings);
      for (const verdict of changes) tab.items.push(addVerdict(table, verdict));
    }
    if (others.length) {
      const details = Object.assign(add(gate, "details"), { open: !changes.length });
      add(details, "summary", "Within the limit");
      const table = addTable(details, headings);
      for (const verdict of others) tab.items.push({ ...addVerdict(table, verdict), uncounted: true });
    }
  }

  function addVerdict(table, verdict) {
    const body = add(table, "tbody");
    const row = add(body, "tr", "", verdict.tone);
    add(row, "td", verdict.ratio);
    add(row, "td", verdict.word);
    add(add(row, "td", verdict.name, "name"), "span", verdict.note, "note");
    add(row, "td", verdict.interval);
    add(row, "td", verdict.times);
    const causes = verdict.causes.map((cause) => cause.text);
    if (causes.length || verdict.remarks.length || verdict.traces.length) {
      const below = add(body, "tr", "", "why");
      add(below, "td").colSpan = 2;
      addCauses(Object.assign(add(below, "td"), { colSpan: 3 }), verdict);
    }
    const words = [verdict.word, verdict.name, verdict.note, ...causes, ...verdict.remarks];
    return { element: body, text: words.join(" ").toLowerCase() };
  }

  function addCauses(cell, verdict) {
    const list = add(cell, "ol");
    for (const cause of verdict.causes) {
      const item = add(list, "li");
      add(item, "span", cause.time, "cost");
      const bar = add(item, "span", "", "bar");
      if (cause.share !== null) {
        bar.title = `${Math.round(100 * cause.share)}% of the slowdown`;
        add(bar, "span").style.width = `${100 * cause.share}%`;
      }
      add(item, "span", cause.text, "cause");
    }
    for (const text of verdict.remarks) add(cell, "p", text);
    for (const text of verdict.traces) add(cell, "p", text, "note");
  }

  function addChanges() {
    const quiet = data.views.some((view) => view.name === "Trends")
      ? "No step and no creep of over 5% stands out from the noise."
      : "No benchmark has been run twice on one machine yet.";
    const tab = addTab("What changed");
    if (data.gate) {
      addGate(tab);
      add(tab.section, "h2", "Over the history", "heading");
    }
    add(tab.section, "p", data.changes.length ? "Worst first. A name leads to its trend." : quiet);
    if (!data.changes.length) return;
    const table = addTable(tab.section, ["Change", "", "Benchmark", "When", "Time per call"]);
    for (const change of data.changes) {
      const row = add(table, "tr", "", change.rank[0] < 2 ? "worse" : change.kind === "faster" ? "better" : "");
      add(row, "td", change.size);
      add(row, "td", change.kind);
      const cell = add(row, "td");
      const name = add(cell, change.chart === null ? "span" : "button", change.name);
      if (change.chart !== null) name.onclick = () => showTrend(change.chart);
      add(cell, "span", change.note, "note");
      add(row, "td", change.when);
      add(row, "td", change.times);
      tab.items.push({ element: row, text: [change.kind, change.name, change.note, change.when].join(" ").toLowerCase() });
    }
  }

  function addChart(tab, grid, chart, uncounted = false) {
    const figure = add(grid, "figure");
    add(figure, "h2", chart.title);
    add(figure, "p", chart.note, "note");
    charts.set(add(figure, "div", "", "plot"), chart);
    tab.items.push({ element: figure, text: [chart.title, chart.note, chart.words].join(" ").toLowerCase(), uncounted });
  }

  function addView(view) {
    const tab = addTab(view.name);
    add(tab.section, "p", view.about);
    const grid = add(tab.section, "div", "", "grid");
    for (const chart of view.charts) addChart(tab, grid, chart);
  }

  function addHeadings(table, { label_headings, columns }) {
    if (columns.some((column) => column.group)) {
      const groups = add(table, "tr");
      for (const _ of label_headings) add(groups, "th");
      columns.forEach(({ group }, at) => {
        if (group && group === columns[at - 1]?.group) groups.lastChild.colSpan += 1;
        else add(groups, "th", group, group ? "group" : "");
      });
    }
    const head = add(table, "tr");
    for (const name of label_headings) add(head, "th", name, "label");
    for (const column of columns) add(head, "th", column.heading, column.is_number ? "" : "label");
  }

  function addGrid(parent, grid) {
    if (grid.caption) add(parent, "p", grid.caption);
    const table = add(add(parent, "div", "", "scrolls"), "table", "", "pivot");
    addHeadings(table, grid);
    for (const { labels, cells } of grid.rows) {
      const row = add(table, "tr", "", cells.length ? "" : "section");
      for (const label of labels) add(row, "td", label, "label");
      if (!cells.length) row.lastChild.colSpan = grid.label_headings.length + grid.columns.length;
      cells.forEach((cell, at) => {
        const tone = cell.is_best ? "best" : cell.is_untimed ? "untimed" : "";
        add(add(row, "td", cell.text, grid.columns[at].is_number ? tone : "label"), "span", cell.mark, "mark");
      });
    }
  }

  function addResults() {
    const tab = addTab("Results");
    add(tab.section, "p", "Each test's last run. The fastest time of a row is green.");
    if (data.failed.length) add(tab.section, "p", `These failed in the last run, and so have no time: ${data.failed.join(", ")}`, "warning");
    for (const result of data.results) {
      const sheet = add(tab.section, "div", "", "sheet result");
      add(sheet, "h2", result.title);
      add(sheet, "p", result.note, "note");
      for (const grid of result.grids) addGrid(sheet, grid);
      for (const text of result.notes) add(sheet, "p", text);
      const rows = result.grids.flatMap((grid) => [...grid.rows.flatMap((row) => row.labels), ...grid.columns.flatMap((column) => [column.group, column.heading])]);
      tab.items.push({ element: sheet, text: [result.title, result.note, result.words, ...rows].join(" ").toLowerCase() });
      for (const text of result.small_print) add(sheet, "p", text, "note");
      const grid = add(tab.section, "div", "", "grid");
      for (const [, chart] of result.plots) addChart(tab, grid, chart, true);
    }
  }

  document.getElementById("about").textContent = data.about;
  damaged.hidden = !data.damaged.length;
  for (const text of data.damaged) add(damaged, "p", `Left out: ${text}`);
  if (data.results.length && data.opens_on_results) addResults();
  addChanges();
  if (data.results.length && !data.opens_on_results) addResults();
  data.views.forEach(addView);
  filter.oninput = applyFilter;
  themeButton.onclick = () => {
    theme = theme === "dark" ? "light" : "dark";
    redraw();
  };
  let width = innerWidth;
  onresize = () => {
    if (width !== innerWidth) redraw();
    width = innerWidth;
  };
  applyFilter();
  show(tabs[0]);
  redraw();
})();
