// Every page reads without this. It only moves, hides and opens what is there, and never writes markup.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = id => document.getElementById(id);

async function copy(button) {
  const code = button.previousElementSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // A page on plain HTTP has no clipboard, and a frame may be refused it.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected: copy it";
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

function setAddress(hash) {
  try {
    history.replaceState(null, "", location.href.split("#")[0] + hash);
  } catch {
    // Some browsers let no sandboxed frame change its address, which nobody sees anyway.
  }
}

function setUpPlan() {
  const items = all("details.item");
  const [search, kind, order, openAll] = ["search", "kind", "order", "open-all"].map(byId);
  const shown = () => items.filter(item => !item.hidden);
  const address = item => `#item-${item.dataset.rank}`;
  // Not the strips: they name an item's neighbours too.
  const texts = items.map(item => {
    const parts = all(".kind, .change, .checks, pre", item).map(part => part.textContent);
    return [item.dataset.names, ...parts].join(" ").toLowerCase();
  });
  const areAllOpen = () => shown().length > 0 && shown().every(item => item.open);
  const labelButton = () => { openAll.textContent = areAllOpen() ? "Close all" : "Open all"; };

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    items.forEach((item, at) => {
      const isOfKind = !kind.value || item.dataset.kind === kind.value;
      item.hidden = !(isOfKind && words.every(word => texts[at].includes(word)));
    });
    const count = shown().length;
    byId("shown").textContent = count === items.length ? "" : `Items that match: ${count} of ${items.length}.`;
    labelButton();
  }

  function reveal(hash) {
    const target = byId(hash.slice(1));
    if (!target) return;
    const item = target.closest(".item");
    if (item?.hidden) {
      search.value = kind.value = "";
      filter();
    }
    for (let fold = target; fold; fold = fold.parentElement.closest("details")) fold.open = true;
    (item ?? target).scrollIntoView();
  }

  search.addEventListener("input", filter);
  kind.addEventListener("change", filter);
  order.addEventListener("change", () => {
    byId("items").append(...[...items].sort((a, b) => a.dataset[order.value] - b.dataset[order.value]));
  });
  openAll.addEventListener("click", () => {
    const open = !areAllOpen();
    for (const item of shown()) item.open = open;
    if (items.some(item => !item.open && address(item) === location.hash)) setAddress("");
    labelButton();
  });
  for (const item of items) {
    item.addEventListener("toggle", labelButton);
    // A click, not a toggle: "Open all" and printing toggle items too. It comes before the item opens.
    item.firstElementChild.addEventListener("click", event => {
      if (event.target.closest("a")) return;
      if (!item.open) setAddress(address(item));
      else if (location.hash === address(item)) setAddress("");
    });
  }
  // A link to the present address need not fire an event.
  for (const link of all("a[href^='#']")) link.addEventListener("click", () => reveal(link.hash));
  // Not hashchange: on a busy browser it comes late, and would undo a search that was typed since.
  addEventListener("popstate", () => reveal(location.hash));
  reveal(location.hash);

  // For browsers that lack ::details-content, with which the style sheet prints a closed item.
  let closed = [];
  addEventListener("beforeprint", () => {
    closed = items.filter(item => !item.open);
    for (const item of closed) item.open = true;
  });
  addEventListener("afterprint", () => {
    for (const item of closed) item.open = false;
  });
}

for (const button of all(".snippet button")) button.addEventListener("click", () => copy(button));
if (byId("items")) setUpPlan();
for (const control of all(".scripted")) control.hidden = false;
