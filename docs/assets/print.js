// Prints in the light scheme, with wide elements scaled to fit. Material opens <details>.
(() => {
  const { body } = document;
  let screenScheme;

  // Store each wide element's width, in its own ems, for print.css.
  function measureWidths() {
    const elements = [...document.querySelectorAll("article :is(table, pre > code, div > math)")];
    body.classList.add("measuring");
    const widths = elements.map(
      (element) => element.scrollWidth / parseFloat(getComputedStyle(element).fontSize),
    );
    body.classList.remove("measuring");
    elements.forEach((element, i) => element.style.setProperty("--width-em", widths[i] + 1));
  }

  function setPrinting(printing) {
    if (printing === body.classList.contains("printing")) return;
    body.classList.toggle("printing", printing);
    if (printing) screenScheme = body.dataset.mdColorScheme;
    body.dataset.mdColorScheme = printing ? "default" : screenScheme;
    if (printing) measureWidths();
  }

  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
  matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
})();
