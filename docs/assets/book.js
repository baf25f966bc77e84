// Both editions use the same anchors, so the language switch can preserve the position.
function getAnchorInView() {
  const getTop = (element) => element.getBoundingClientRect().top;
  const target = document.querySelector("article :target");
  if (target && getTop(target) >= 0 && getTop(target) < innerHeight / 2) return target.id;
  if (scrollY === 0) return "";
  const headings = [...document.querySelectorAll("article :is(h2, h3, h4)[id]")];
  const visibleHeadings = headings.filter((heading) => !heading.closest("details:not([open])"));
  // The last sections of a page never reach the top of the viewport.
  const isAtEnd = scrollY + innerHeight >= document.documentElement.scrollHeight - 1;
  if (isAtEnd && visibleHeadings.includes(target) && getTop(target) >= 0) return target.id;
  return visibleHeadings.findLast((heading) => getTop(heading) < innerHeight / 3)?.id ?? "";
}

for (const link of document.querySelectorAll("a[hreflang]")) {
  for (const event of ["click", "pointerdown"]) {
    link.addEventListener(event, () => (link.hash = getAnchorInView()));
  }
}

// Set book.css's classes on the tables that are wider than the page.
document$.subscribe(() => {
  for (const scroller of document.querySelectorAll("article .md-typeset__scrollwrap")) {
    const getOverflow = () => scroller.scrollWidth - scroller.clientWidth;
    const updateScrollHint = () =>
      scroller.classList.toggle("overflows-right", getOverflow() > scroller.scrollLeft + 1);
    let width;
    const updateLayout = () => {
      if (width === scroller.clientWidth) return;
      width = scroller.clientWidth;
      scroller.classList.remove("sticky-column");
      const columnWidth = scroller.querySelector("tr > *").getBoundingClientRect().width;
      scroller.style.setProperty("--first-column", `min(${Math.ceil(columnWidth) + 2}px, 40vw)`);
      scroller.classList.toggle("sticky-column", getOverflow() > 1);
      scroller.classList.toggle("scrollable", getOverflow() > 1); // a narrower first column may fit
      updateScrollHint();
    };
    updateLayout();
    scroller.addEventListener("scroll", updateScrollHint);
    new ResizeObserver(() => requestAnimationFrame(updateLayout)).observe(scroller);
  }
});
