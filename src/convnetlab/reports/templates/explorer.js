// The gallery shows the test images that match the two menus. A click on a cell sets them.
const truth = document.getElementById("truth");
const answer = document.getElementById("answer");
const more = document.getElementById("more");
const gallery = document.getElementById("pictures");
const counts = JSON.parse(gallery.dataset.counts);
const AT_FIRST = 24;

function matches(label, given) {
  if (truth.value !== "any" && label !== Number(truth.value)) return false;
  return answer.value === "wrong" ? label !== given : given === Number(answer.value);
}

function show(limit) {
  let found = 0;
  for (const figure of gallery.children) {
    const fits = matches(Number(figure.dataset.truth), Number(figure.dataset.answer));
    figure.hidden = !fits || ++found > limit;
  }
  const total = counts.reduce((sum, [label, given, n]) => sum + n * matches(label, given), 0);
  const status = total ? `Showing ${Math.min(found, limit)} of ${total}.` : "There is no such image.";
  document.getElementById("status").textContent = status;
  more.hidden = found <= limit;
  for (const cell of document.querySelectorAll(".matrix [data-cell]")) {
    cell.classList.toggle("chosen", cell.dataset.cell === `${truth.value} ${answer.value}`);
  }
}

document.addEventListener("click", (event) => {
  const cell = event.target.closest("[data-cell]");
  if (!cell) return;
  [truth.value, answer.value] = cell.dataset.cell.split(" ");
  show(AT_FIRST);
  document.getElementById("mistakes").scrollIntoView({ behavior: "smooth" });
});
truth.onchange = answer.onchange = () => show(AT_FIRST);
more.onclick = () => show(Infinity);
document.querySelector(".controls").hidden = false;
show(AT_FIRST);
