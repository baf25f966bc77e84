// A tooltip with a token's loss, for mouse, touch and keyboard. It replaces the title attribute.
const tooltip = document.getElementById("tooltip");
let selectedToken = null;

function showTooltip(token) {
  selectedToken?.classList.remove("selected");
  selectedToken = token;
  tooltip.hidden = !token;
  if (!token) return;
  token.classList.add("selected");
  tooltip.textContent = token.dataset.tooltip;
  const box = [...token.getClientRects()].at(-1);
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
  const left = box.left + box.width / 2 - tooltip.offsetWidth / 2;
  const topIfAbove = box.top - tooltip.offsetHeight - 6;
  tooltip.style.left = scrollX + Math.max(8, Math.min(left, maxLeft)) + "px";
  tooltip.style.top = scrollY + (topIfAbove > 0 ? topIfAbove : box.bottom + 6) + "px";
}

for (const quote of document.querySelectorAll("blockquote")) {
  const tokens = [...quote.children];
  for (const token of tokens) {
    token.dataset.tooltip = token.title;
    token.removeAttribute("title");
    token.tabIndex = -1;
  }
  // Roving tabindex: a passage is one tab stop, and the arrow keys move within it.
  tokens[0].tabIndex = 0;
  quote.addEventListener("focusin", ({ target }) => {
    for (const token of tokens) token.tabIndex = token === target ? 0 : -1;
    showTooltip(target);
  });
  quote.addEventListener("focusout", () => showTooltip(null));
  quote.addEventListener("keydown", (event) => {
    const index = tokens.indexOf(event.target);
    const step = getComputedStyle(quote).direction === "rtl" ? -1 : 1;
    const targetIndices = { ArrowRight: index + step, ArrowLeft: index - step, Home: 0, End: tokens.length - 1 };
    if (event.key === "Escape") showTooltip(null);
    if (!(event.key in targetIndices) || event.altKey || event.metaKey) return;
    event.preventDefault();
    tokens[targetIndices[event.key]]?.focus();
  });
}

for (const eventType of ["pointermove", "click"]) {
  document.addEventListener(eventType, ({ target }) => showTooltip(target.closest("[data-tooltip]")));
}
