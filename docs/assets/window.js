// Shows the plan that the sliders select. Every plan was computed by loss.py and
// rendered during the build, so this file has no window logic.
document.addEventListener("input", (event) => {
  const figure = event.target.closest(".window-plans");
  if (!figure) return;
  const size = figure.querySelector('[name="window"]');
  const stride = figure.querySelector('[name="stride"]');
  stride.max = size.value; // the browser clamps the value
  for (const slider of [size, stride]) slider.nextElementSibling.value = slider.value;
  for (const plan of figure.querySelectorAll("[data-window]")) {
    plan.hidden = plan.dataset.window !== size.value || plan.dataset.stride !== stride.value;
  }
});
