"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// A mark on a curve links to its incident, which then opens.
function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  for (let each = target; each; each = each.parentElement.closest("details")) each.open = true;
  target?.scrollIntoView();
}
addEventListener("hashchange", openTarget);
openTarget();

// The ticked samples, each with its reason.
function ticked() {
  const rows = new Map();
  for (const box of all("input[data-ids]:checked")) {
    for (const id of JSON.parse(box.dataset.ids)) rows.set(id, box.dataset.reason);
  }
  return rows;
}

// An apostrophe keeps a spreadsheet from taking text for a formula. `data.exclude` removes it.
function cell(text) {
  return `"${(/^(\s*[=+@-]|[\t\r])/.test(text) ? "'" : "") + text.replaceAll('"', '""')}"`;
}

function download() {
  const lines = [["id", "reason"], ...ticked()].map(row => row.map(cell).join(",") + "\r\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], {type: "text/csv"}));
  link.download = "exclude.csv";
  link.click();
}

const basket = document.getElementById("basket");
if (basket) {
  const count = () => {
    const size = ticked().size;
    basket.hidden = !size;
    document.getElementById("ticked").textContent = size.toLocaleString("en");
  };
  document.addEventListener("change", count);
  document.getElementById("download").addEventListener("click", download);
  for (const button of all("[data-ticks]")) {
    button.addEventListener("click", () => {
      const boxes = all("input[data-ids]", button.closest(".group"));
      const wanted = button.textContent === "Tick all";
      for (const box of boxes) box.checked = wanted;
      button.textContent = wanted ? "Untick all" : "Tick all";
      count();
    });
  }
  addEventListener("pageshow", count);
  count();
}

// Numbers sort as numbers. Empty cells come last in both directions.
function compare(first, second, direction) {
  if (!first || !second) return !first - !second;
  const [a, b] = [first, second].map(text => Number(text.replace(/%$/, "")));
  if (isNaN(a) !== isNaN(b)) return isNaN(a) - isNaN(b);
  return direction * (isNaN(a) ? first.localeCompare(second, "en", {numeric: true}) : a - b);
}

for (const table of all("table[data-sorts]")) {
  const heads = all("th", table.tHead);
  heads.forEach((head, column) => head.addEventListener("click", () => {
    const direction = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const each of heads) each.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const text = row => row.cells[column].textContent.trim();
    const rows = [...table.tBodies[0].rows].sort((a, b) => compare(text(a), text(b), direction));
    table.tBodies[0].append(...rows);
  }));
}
