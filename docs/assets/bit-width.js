// Shows the bit width that the slider selects. The chapter's code quantized and
// scored the model at every width during the build.
document.addEventListener("input", ({ target }) => {
  const figure = target.closest(".bit-width");
  if (!figure) return;
  figure.querySelector("output").value = target.value;
  for (const frame of figure.querySelectorAll("[data-bits]")) {
    frame.hidden = frame.dataset.bits !== target.value;
  }
});
