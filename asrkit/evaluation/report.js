"use strict";
const search = document.querySelector("nav input");
const collator = new Intl.Collator(undefined, { numeric: true });
const folded = text => text.normalize("NFC").toLowerCase().replace(/\s+/g, " ");

// A line of marked errors is read twice, as the reference and as the hypothesis,
// so that a phrase of either is found.
function without(tag, node) {
  if (node.nodeName === tag) return "";
  return node.data ?? Array.from(node.childNodes, child => without(tag, child)).join("");
}

function searchable(item) {
  const parts = [...item.querySelectorAll("td:first-child, p")];
  return parts.flatMap(part => [without("INS", part), without("DEL", part)]).map(folded).join("\n");
}

function sortChildren(parent, key, compare) {
  const keyed = Array.from(parent.children, item => [key(item), item]);
  parent.replaceChildren();
  for (const [, item] of keyed.sort((a, b) => compare(a[0], b[0]))) parent.append(item);
  parent.dispatchEvent(new Event("sorted"));
}

function setUpTable(table) {
  const body = table.tBodies[0], heads = [...table.tHead.rows[0].cells];
  heads.forEach((head, column) => head.addEventListener("click", () => {
    // The first column names the rows. The others hold figures, which start with the largest.
    const order = head.getAttribute("aria-sort");
    const sign = (order ? order === "descending" : column === 0) ? 1 : -1;
    heads.forEach(other => other.removeAttribute("aria-sort"));
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const number = text => column ? parseFloat(text.replaceAll(",", "")) : NaN;
    const compare = (a, b) => sign * (number(a) - number(b) || collator.compare(a, b));
    sortChildren(body, row => row.cells[column].textContent, compare);
  }));
}

function setUpList(list) {
  const parent = list.querySelector("tbody, .articles"), menu = list.querySelector("select");
  const status = list.querySelector("output"), more = status.nextElementSibling;
  const size = Number(list.dataset.size), texts = new Map();
  let limit = size;

  function matches(item, query) {
    if (!texts.has(item)) texts.set(item, searchable(item));
    return texts.get(item).includes(query);
  }

  function show(most) {
    const query = folded(search.value).trim(), items = [...parent.children];
    let found = 0;
    limit = most;
    for (const item of items) item.hidden = (query && !matches(item, query)) || ++found > limit;
    const [shown, total] = [Math.min(found, limit), found].map(n => n.toLocaleString("en"));
    if (query) status.value = found ? `${shown} of ${total} that match` : "No match";
    else status.value = found > limit ? `${shown} of ${total}` : found ? "" : "None";
    more.hidden = found <= limit;
  }

  search.addEventListener("input", () => show(size));
  parent.addEventListener("sorted", () => show(limit));
  more.addEventListener("click", () => show(2 * limit));
  menu?.addEventListener("change", () => {
    const key = item => item.querySelector("[data-keys]").dataset.keys.split(" ")[menu.selectedIndex];
    sortChildren(parent, key, (a, b) => a - b);
  });
  show(size);
}

function addShortcut(heading, _, headings) {
  if (headings.length < 2) return;
  const button = document.createElement("button");
  button.textContent = button.title = heading.textContent;
  button.addEventListener("click", () => heading.scrollIntoView());
  search.nextElementSibling.append(button);
}

document.querySelectorAll("table").forEach(setUpTable);
document.querySelectorAll(".list").forEach(setUpList);
document.querySelectorAll("h2").forEach(addShortcut);
