const STEP_MS = 250; // twice real time

for (const clip of document.querySelectorAll(".clip")) {
  const button = clip.querySelector("button"), slider = clip.querySelector("input");
  const tracks = [...clip.querySelectorAll("figure")].map((track) => track.querySelectorAll(".still"));
  let timer = null, untouched = true;

  const show = (step) => {
    slider.value = step;
    untouched = false;
    for (const stills of tracks) {
      stills.forEach((still, at) => (still.hidden = at !== Math.min(step, stills.length - 1)));
    }
  };
  const pause = () => {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  };
  const play = () => {
    if (untouched || slider.value === slider.max) show(0);
    button.textContent = "Pause";
    timer = setInterval(() => {
      show(slider.valueAsNumber + 1);
      if (slider.value === slider.max) pause();
    }, STEP_MS);
  };

  button.onclick = clip.querySelector(".tracks").onclick = () => (timer ? pause() : play());
  slider.oninput = () => {
    pause();
    show(slider.valueAsNumber);
  };
  clip.querySelector(".controls").hidden = false;
}
