// Keeps a page usable while htmx replaces parts of it, and says when a request fails.
(() => {
  const trouble = document.getElementById("trouble");
  const login = new URL("../login", document.currentScript.src);
  const say = (text) => {
    trouble.textContent = text;
    trouble.hidden = !text;
  };

  let kept = [];
  document.addEventListener("htmx:beforeSwap", () => {
    const remember = (selector, property) =>
      [...document.querySelectorAll(selector)].map((each) => [each.id, property, each[property]]);
    kept = [
      ...remember("details[id]:not(form details)", "open"),
      ...remember("input[id]:checked", "checked"),
      ...remember(".scroll[id]", "scrollLeft"),
    ];
  });
  document.addEventListener("htmx:afterSwap", () => {
    for (const [id, property, value] of kept) {
      const element = document.getElementById(id);
      if (element) element[property] = value;
    }
  });
  // htmx announces each replaced part; the page is redrawn once for them all.
  let pending;
  document.addEventListener("htmx:afterSettle", () => {
    pending ??= Promise.resolve().then(() => {
      pending = null;
      document.dispatchEvent(new Event("refreshed"));
    });
  });

  document.addEventListener("htmx:afterRequest", ({ detail: { xhr, successful } }) => {
    if (successful) return say("");
    if (!xhr.status) {
      return say("The server does not answer, so this page may be out of date. After `autotune run` ends, open its report.html.");
    }
    say(xhr.responseText);
    if (xhr.status === 401) {
      trouble.append(" ", Object.assign(document.createElement("a"), { href: login, target: "_blank", text: "Log in in a new tab" }));
    }
  });

  document.addEventListener("submit", (event) => {
    const question = event.submitter?.dataset.confirm;
    if (question && !confirm(question)) event.preventDefault();
  });
})();
