const { shown, numExperts } = document.currentScript.dataset;
const tokens = document.querySelectorAll(".sample span");
let layer = shown;
let alone = null; // The one expert whose tokens are coloured, or null for all.

function draw() {
  for (const panel of document.querySelectorAll("[data-layer]")) panel.hidden = panel.dataset.layer !== layer;
  for (const button of document.querySelectorAll("nav button")) button.ariaPressed = button.dataset.choose === layer;
  for (const token of tokens) {
    const expert = token.dataset.experts.split(" ")[layer];
    const dropped = expert === numExperts;
    token.title = dropped ? "dropped" : `expert ${expert}`;
    token.style.setProperty("--expert", expert);
    token.classList.toggle("plain", dropped || (alone !== null && alone !== expert));
  }
}

document.addEventListener("click", ({ target }) => {
  layer = target.closest("[data-choose]")?.dataset.choose ?? layer;
  alone = (alone === null && target.style.getPropertyValue("--expert").trim()) || null;
  draw();
});
draw();
