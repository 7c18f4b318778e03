// Streamlit reruns on its R key, and marks the app while the script runs.
async (rounds) => {
  const [app, slider] = [document.querySelector("[data-test-script-state]"), document.querySelector("[name=noise]")];
  for (let n = 0; n < rounds; n++) {
    const ended = new Promise((done) => {
      const observer = new MutationObserver(() => app.dataset.testScriptState === "notRunning" && done(observer.disconnect()));
      observer.observe(app, { attributeFilter: ["data-test-script-state"] });
    });
    for (const type of ["keydown", "keyup"]) document.body.dispatchEvent(new KeyboardEvent(type, { key: "r", keyCode: 82, which: 82, bubbles: true }));
    await ended;
    slider.value = (n % 60) / 20;
    slider.dispatchEvent(new Event("input", { bubbles: true }));
  }
}
